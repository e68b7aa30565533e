"""A link with delay, on loopback, for kernels without netem."""

import contextlib
import queue
import socket
import threading
import time

NEAR_HOST, FAR_HOST = "127.0.0.2", "127.0.0.1"


class DelayingRelay:
    """Passes connections from a port of NEAR_HOST to that of FAR_HOST, holding each byte for `delay_s` either way."""

    def __init__(self, port, delay_s):
        self._port, self._delay_s = port, delay_s
        self._server = socket.create_server((NEAR_HOST, port))
        _start(self._serve)

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._server.accept()[0], socket.create_connection((FAR_HOST, self._port))
                for source, target in (ends, ends[::-1]):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    in_flight = queue.Queue(64)
                    _start(self._take, source, in_flight)
                    _start(_deliver, in_flight, target)

    def _take(self, source, in_flight):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                in_flight.put((time.perf_counter() + self._delay_s, data))
        in_flight.put(None)


def _deliver(in_flight, target):
    with contextlib.suppress(OSError):
        for due, data in iter(in_flight.get, None):
            time.sleep(max(due - time.perf_counter(), 0))
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def _start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
