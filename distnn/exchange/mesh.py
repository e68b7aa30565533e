"""Connects the tasks of a "peer" sum to each other."""

from __future__ import annotations

import threading
from collections.abc import Collection
from typing import Any

from distnn.exchange.transport.auth import Address, Credentials, connect
from distnn.exchange.transport.channel import Channel, ChannelError, ChannelTimeout
from distnn.exchange.transport.listener import Listener


class Mesh:
    """Connects one task to its partners. Task 0 distributes the addresses, so the driver sends each task only one."""

    def __init__(
        self, credentials: Credentials, host: str, bind_host: str | None, timeout_s: float, local: bool
    ) -> None:
        self.channels: dict[int, Channel] = {}
        self._credentials = credentials
        self._timeout_s = timeout_s
        self._listener = Listener(credentials, host, bind_host=bind_host, timeout_s=timeout_s, local=local)
        self.address = self._listener.address
        self._opened: list[Channel] = []
        self._lock = threading.Lock()
        self._closed = False

    def meet(self, task: int, tasks: int, root: Address, about: Any) -> list[dict]:
        """Returns every task's "address" and its "about", which may be any JSON value."""
        self._own = {"task": task, "address": self.address, "about": about}
        if task == 0:
            self._members = [self._own, *self._accept(task, set(range(1, tasks)))]
            for channel in self.channels.values():
                channel.send({"members": self._members})
        else:
            self._connect(0, root)
            self._members = self.channels[0].receive(2 * self._timeout_s).message["members"]  # It knows who is missing.
        return self._members

    def join(self, task: int, partners: Collection[int]) -> None:
        """Leaves in `channels` one to each partner, which must name this task as a partner too. It stops listening."""
        for other in self.channels.keys() - partners:
            self.channels.pop(other).close()
        for earlier in sorted(each for each in partners if 0 < each < task):
            self._connect(earlier, Address(*self._members[earlier]["address"]))
        self._accept(task, set(partners) - self.channels.keys())
        self._listener.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for channel in self._opened:
            channel.close()
        self._listener.close()

    def _connect(self, task: int, address: Address) -> None:
        channel = connect(address, self._credentials, self._timeout_s, self._track)
        self._register(channel, task, address)
        channel.send({"to": address, "member": self._own})

    def _accept(self, task: int, missing: set[int]) -> list[dict]:
        members = {}
        while missing:
            channel = self._listener.accept(self._timeout_s)
            if channel is None:
                raise ChannelTimeout(
                    f"Tasks {sorted(missing)} did not connect to task {task} at {self.address} in "
                    f"{self._timeout_s:g} s. With exchange='peer', executors must be able to reach each other."
                )
            self._track(channel)
            hello = channel.receive().message
            member = hello.get("member", {})
            if hello.get("to") != list(self.address) or member["task"] not in missing:
                channel.close()  # The port was reused, and this is a task of an earlier launch.
                continue
            missing.remove(member["task"])
            members[member["task"]] = member
            self._register(channel, member["task"], Address(*member["address"]))
        return [members[later] for later in sorted(members)]

    def _register(self, channel: Channel, task: int, address: Address) -> None:
        channel.name = f"task {task} ({address.host})"
        self.channels[task] = channel

    def _track(self, channel: Channel) -> None:
        with self._lock:
            self._opened.append(channel)
            if self._closed:
                channel.close()
                raise ChannelError("The sum was closed while its tasks were connecting.")
