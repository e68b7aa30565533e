"""Opening a channel: each end proves that it holds the fit's secret, without sending it."""

from __future__ import annotations

import hmac
import secrets
import socket
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple

from distnn.exchange.channel import Channel
from distnn.exchange.credentials import Credentials
from distnn.exchange.errors import ChannelError
from distnn.exchange.memory import CAN_SHARE

HANDSHAKE_S = 20.0
GREETING = b"distnn/1"  # The digit is the version of everything that this package sends.
_NONCE_BYTES = _PROOF_BYTES = 32


class Address(NamedTuple):
    """Where a Listener is. `local_name` is its abstract Unix socket, which only its own network namespace sees."""

    host: str
    port: int
    local_name: str = ""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def connect(
    address: Address, credentials: Credentials, timeout_s: float, on_open: Callable[[Channel], None] | None = None
) -> Channel:
    """A channel to a Listener with the same credentials, or a ChannelError that names the address.

    `on_open` sees the channel before the handshake, so that another thread can close it to end the wait.
    """
    handshake_s = min(timeout_s, HANDSHAKE_S)
    try:
        sock = _connect_locally(address, handshake_s) or socket.create_connection(address[:2], handshake_s)
        channel = Channel(sock, str(address), handshake_s)
        channel.own_host = _route_to(address) if channel.local else sock.getsockname()[0]
    except OSError as error:
        raise ChannelError(f"Could not connect to {address}: {error}.") from None
    try:
        if on_open:
            on_open(channel)
        if credentials.tls and not channel.local:
            channel.start_tls(credentials.tls_context(server=False), server=False)
        nonce, challenge, proof = secrets.token_bytes(_NONCE_BYTES), bytearray(_NONCE_BYTES), bytearray(_PROOF_BYTES)
        channel.write(GREETING + nonce)
        channel.read(challenge)
        transcript = _transcript(channel, nonce, challenge)
        channel.write(credentials.proof(b"client" + transcript))
        channel.read(proof)
        _check(channel, proof, credentials.proof(b"server" + transcript))
    except ChannelError as error:
        channel.close()
        raise type(error)(f"The handshake with {address} failed. {error}") from None
    channel.timeout_s = timeout_s
    return channel


def admit(channel: Channel, credentials: Credentials, tls: ssl.SSLContext | None) -> None:
    """The listener's half. A stranger gets random bytes and nothing else, and only 72 of its bytes are read."""
    if tls and not channel.local:
        channel.start_tls(tls, server=True)
    greeting, nonce, proof = bytearray(len(GREETING)), bytearray(_NONCE_BYTES), bytearray(_PROOF_BYTES)
    channel.read(greeting, nonce)
    if greeting != GREETING:
        raise ChannelError(f"{channel.name} does not speak this version of the protocol.")
    challenge = secrets.token_bytes(_NONCE_BYTES)
    channel.write(challenge)
    channel.read(proof)
    transcript = _transcript(channel, nonce, challenge)
    _check(channel, proof, credentials.proof(b"client" + transcript))
    channel.write(credentials.proof(b"server" + transcript))


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """A socket's family and address, IPv4 first, as the JVM resolves the same name."""
    family, *_, where = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda info: info[0])
    return family, where


def _route_to(address: Address) -> str:
    """The address that a TCP connection would come from. Connecting a UDP socket sends nothing."""
    family, where = resolve(address.host, address.port)
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect(where)
        return sock.getsockname()[0]


def _transcript(channel: Channel, nonce: bytes | bytearray, challenge: bytes | bytearray) -> bytes:
    # Naming the transport keeps a relay from passing off a remote end as a local one, which would skip TLS.
    return GREETING + nonce + challenge + (b"local" if channel.local else b"remote")


def _check(channel: Channel, proof: bytearray, expected: bytes) -> None:
    if not hmac.compare_digest(proof, expected):
        raise ChannelError(f"{channel.name} did not prove the fit's secret.")


def _connect_locally(address: Address, timeout_s: float) -> socket.socket | None:
    if not address.local_name or not CAN_SHARE:
        return None
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(timeout_s)
    if sock.connect_ex("\0" + address.local_name) == 0:
        return sock
    sock.close()
    return None
