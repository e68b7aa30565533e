"""Sums gradients between processes. This package knows buffers and sockets, not models, and is internal."""

from distnn.exchange.driver import Aggregator, DriverSum, DropRule
from distnn.exchange.peer import PeerSum, Unreachable
from distnn.exchange.sums import LocalSum, Sum, SumSpec, Total
from distnn.exchange.transport.auth import Address, Credentials, connect
from distnn.exchange.transport.channel import Channel, ChannelError, ChannelTimeout
from distnn.exchange.transport.listener import Listener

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
    "Unreachable",
    "connect",
]
