import contextlib
import dataclasses
import logging
import os
import pickle
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from distnn.exchange import Address, ChannelError, ChannelTimeout, Credentials, Listener, connect
from distnn.exchange.transport import listener as listener_module
from distnn.exchange.transport.auth import GREETING
from tests.exchange.helpers import HOST, in_threads

with_and_without_tls = pytest.mark.parametrize("tls", [False, True])


def assert_serves(listener, credentials):
    """A member gets in, and nobody else has."""
    with connect(listener.address, credentials, 30) as client, listener.accept(30) as server:
        client.send({"from": "member"})
        assert server.receive().message == {"from": "member"}
    assert listener.accept(0) is None


def read_until_closed(sock):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := sock.recv(1 << 16):
            data += piece
    return data


def recorded_session(credentials, listener, message):
    """The bytes that a client and the listener send each other, as a relay between them sees them."""

    def relay(ends):
        data = b""
        with contextlib.suppress(OSError):
            while piece := ends[0].recv(1 << 16):
                data += piece
                ends[1].sendall(piece)
            ends[1].shutdown(socket.SHUT_WR)
        return data

    def talk(address):
        with connect(address, credentials, 30) as client, listener.accept(30) as server:
            client.send(message)
            assert server.receive().message == message

    with socket.create_server((HOST, 0)) as tap, ThreadPoolExecutor() as pool:
        talking = pool.submit(talk, Address(*tap.getsockname()))
        with tap.accept()[0] as near, socket.create_connection(listener.address[:2], 30) as far:
            recorded = in_threads(relay, [(near, far), (far, near)])
        talking.result()
    return recorded


@with_and_without_tls
def test_the_secret_is_neither_sent_nor_shown_and_tls_hides_the_rest(tls):
    credentials = pickle.loads(pickle.dumps(Credentials.create(tls)))
    with Listener(credentials, HOST) as listener:
        wire = b"".join(recorded_session(credentials, listener, {"weights": "plain to see"}))
    assert credentials.secret not in wire and credentials.secret.hex().encode() not in wire
    assert (b"plain to see" in wire) != tls
    assert repr(credentials) == "Credentials()"


def test_a_recorded_handshake_does_not_open_the_door_again():
    credentials = Credentials.create()
    with Listener(credentials, HOST) as listener:
        sent, _ = recorded_session(credentials, listener, {})
        with socket.create_connection(listener.address[:2], 30) as sock:
            sock.sendall(sent)
            assert len(read_until_closed(sock)) <= 32
        assert_serves(listener, credentials)


@with_and_without_tls
@pytest.mark.parametrize("local", [False, True])
def test_another_secret_is_refused(tls, local, caplog):
    credentials = Credentials.create(tls)
    with caplog.at_level(logging.DEBUG, "distnn"), Listener(credentials, HOST, local=local) as listener:
        with pytest.raises(ChannelError, match=f"handshake with {listener.address} failed"):
            connect(listener.address, dataclasses.replace(credentials, secret=bytes(32)), 30)
        assert_serves(listener, credentials)
    assert credentials.secret.hex() not in caplog.text and repr(credentials.secret) not in caplog.text


def test_a_server_that_cannot_prove_the_secret_is_refused():
    with socket.create_server((HOST, 0)) as impostor, ThreadPoolExecutor() as pool:
        connecting = pool.submit(connect, Address(*impostor.getsockname()), Credentials.create(), 30)
        with impostor.accept()[0] as sock, pytest.raises(ChannelError, match="did not prove"):
            sock.sendall(bytes(64))
            connecting.result()


def test_another_fits_certificate_is_refused():
    credentials = Credentials.create(tls=True)
    other = dataclasses.replace(credentials, certificate=Credentials.create(tls=True).certificate)
    with Listener(credentials, HOST, local=False) as listener, pytest.raises(ChannelError, match="CERTIFICATE_VERIFY"):
        connect(listener.address, other, 30)


@with_and_without_tls
def test_garbage_harms_nothing_and_is_logged_once(tls, caplog):
    rng = random.Random(0)
    credentials = Credentials.create(tls)
    openings = [b"", GREETING, b"\xff\xff\xff\xff", b"GET / HTTP/1.1\r\n", b"\x16\x03\x01"]
    with Listener(credentials, HOST, local=False) as listener:
        for _ in range(60):
            with socket.create_connection(listener.address[:2], 30) as sock, contextlib.suppress(OSError):
                sock.sendall(rng.choice(openings) + rng.randbytes(rng.choice([0, 3, 32, 64, 100_000])))
                sock.shutdown(socket.SHUT_WR)
                read_until_closed(sock)
        assert_serves(listener, credentials)
    assert [record.levelname for record in caplog.records if record.levelno > logging.DEBUG] == ["WARNING"]


def test_silent_connections_beyond_the_limit_do_not_keep_a_member_out(monkeypatch):
    monkeypatch.setattr(listener_module, "MAX_HANDSHAKES", 8)
    monkeypatch.setattr(listener_module, "HANDSHAKE_S", 600)
    credentials = Credentials.create()
    with Listener(credentials, HOST, local=False) as listener, contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(listener.address[:2], 30)) for _ in range(12)]
        assert_serves(listener, credentials)
        assert read_until_closed(silent[0]) == b""


def test_a_silent_connection_is_dropped(monkeypatch):
    monkeypatch.setattr(listener_module, "HANDSHAKE_S", 0.1)
    with Listener(Credentials.create(), HOST) as listener, socket.create_connection(listener.address[:2], 30) as sock:
        assert read_until_closed(sock) == b""


@with_and_without_tls
def test_more_members_than_the_limit_may_come_at_once(tls, monkeypatch):
    monkeypatch.setattr(listener_module, "MAX_HANDSHAKES", 8)
    monkeypatch.setattr(listener_module, "_CROWDED_HANDSHAKE_S", 30)
    credentials = Credentials.create(tls)
    with Listener(credentials, HOST, local=False) as listener:
        clients = in_threads(lambda _: connect(listener.address, credentials, 30), range(30))
        servers = [listener.accept(30) for _ in clients]
        assert all(servers) and listener.refused == 0
        for channel in clients + servers:
            channel.close()


def test_it_binds_only_where_it_is_told_and_advertises_the_other_name():
    credentials = Credentials.create()
    with Listener(credentials, "localhost", bind_host=HOST, local=False) as listener:
        assert listener.address.host == "localhost"
        assert_serves(listener, credentials)
        with socket.create_server(("127.0.0.2", listener.address.port)):  # Taken, had it bound every address.
            pass


def test_failures_to_listen_and_to_connect_name_the_address():
    with socket.create_server((HOST, 0)) as mute:
        address = Address(*mute.getsockname())
        with pytest.raises(ChannelError, match=f"Could not listen on {address}"):
            Listener(Credentials.create(), *address[:2])
        with pytest.raises(ChannelTimeout, match=str(address)):
            connect(address, Credentials.create(), 0.05)
    with socket.socket() as not_listening:
        not_listening.bind((HOST, 0))
        address = Address(*not_listening.getsockname())
        with pytest.raises(ChannelError, match=f"Could not connect to {address}"):
            connect(address, Credentials.create(), 5)


def test_closing_wakes_accept_and_leaves_nothing_open():
    credentials = Credentials.create()
    before = set(os.listdir("/dev/fd"))
    with ThreadPoolExecutor() as pool, Listener(credentials, HOST) as listener:
        waiting = pool.submit(listener.accept, np.inf)
        with socket.create_connection(listener.address[:2], 30) as silent:
            listener.close()
            assert isinstance(waiting.exception(30), ChannelError) and read_until_closed(silent) == b""
    assert set(os.listdir("/dev/fd")) <= before


@pytest.mark.timeout(60)
def test_a_wait_that_runs_out_as_it_begins_still_ends():
    credentials = Credentials.create()
    for wait_s in np.linspace(0, 2e-6, 2000):
        with Listener(credentials, HOST) as listener:
            assert listener.accept(wait_s) is None
