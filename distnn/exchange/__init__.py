"""Summing gradients between processes. It knows buffers and sockets, not models, and is internal to distnn."""

from distnn.exchange.aggregator import Aggregator
from distnn.exchange.channel import Channel
from distnn.exchange.credentials import Credentials
from distnn.exchange.driver import DriverSum
from distnn.exchange.dropping import DropRule
from distnn.exchange.errors import ChannelError, ChannelTimeout
from distnn.exchange.handshake import Address, connect
from distnn.exchange.listener import Listener
from distnn.exchange.peer import PeerSum
from distnn.exchange.sums import LocalSum, Sum, SumSpec, Total

__all__ = [
    "Address",
    "Aggregator",
    "Channel",
    "ChannelError",
    "ChannelTimeout",
    "Credentials",
    "DriverSum",
    "DropRule",
    "Listener",
    "LocalSum",
    "PeerSum",
    "Sum",
    "SumSpec",
    "Total",
    "connect",
]
