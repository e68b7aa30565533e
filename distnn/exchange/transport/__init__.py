"""Authenticated connections between processes, over sockets or shared memory."""
