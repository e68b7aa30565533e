"""Connecting every task to every other."""

from __future__ import annotations

import threading
from typing import Any

from distnn.exchange.channel import Channel
from distnn.exchange.credentials import Credentials
from distnn.exchange.errors import ChannelError, ChannelTimeout
from distnn.exchange.handshake import Address, connect
from distnn.exchange.listener import Listener


class Mesh:
    """One task's connections. Task 0 passes the addresses round, so the driver sends each task only one."""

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

    def join(self, task: int, tasks: int, root: Address, about: Any) -> list[Any]:
        """Fill `channels` and stop listening. Returns what each task said `about` itself, which is JSON."""
        own = {"task": task, "address": self.address, "about": about}
        if task == 0:
            members = [own, *self._accept_later_tasks(task, tasks)]
            for channel in self.channels.values():
                channel.send({"members": members})
        else:
            self._connect(0, root, own)
            members = self.channels[0].receive(2 * self._timeout_s).message["members"]  # Task 0 knows who is missing.
            for earlier in range(1, task):
                self._connect(earlier, Address(*members[earlier]["address"]), own)
            self._accept_later_tasks(task, tasks)
        self._listener.close()
        return [member["about"] for member in members]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for channel in self._opened:
            channel.close()
        self._listener.close()

    def _connect(self, task: int, address: Address, own: dict) -> None:
        channel = connect(address, self._credentials, self._timeout_s, self._keep)
        self._name(channel, task, address)
        channel.send({"to": address, "member": own})

    def _accept_later_tasks(self, task: int, tasks: int) -> list[dict]:
        members = {}
        missing = set(range(task + 1, tasks))
        while missing:
            channel = self._listener.accept(self._timeout_s)
            if channel is None:
                raise ChannelTimeout(
                    f"Tasks {sorted(missing)} did not connect to task {task} at {self.address} in "
                    f"{self._timeout_s:g} s. With exchange='peer', executors must be able to reach each other."
                )
            self._keep(channel)
            hello = channel.receive().message
            member = hello.get("member", {})
            if hello.get("to") != list(self.address) or member["task"] not in missing:
                channel.close()  # A task of an earlier launch, when the port has been used again.
                continue
            missing.remove(member["task"])
            members[member["task"]] = member
            self._name(channel, member["task"], Address(*member["address"]))
        return [members[later] for later in sorted(members)]

    def _name(self, channel: Channel, task: int, address: Address) -> None:
        channel.name = f"task {task} ({address.host})"
        self.channels[task] = channel

    def _keep(self, channel: Channel) -> None:
        with self._lock:
            self._opened.append(channel)
            if self._closed:
                channel.close()
                raise ChannelError("The sum was closed while its tasks were connecting.")
