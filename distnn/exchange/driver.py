"""The "driver" sum: each task's `DriverSum` sends its subtrees to the driver's `Aggregator`, and gets the total back.

A request starts with float64 numbers: the step, the task's working time, whether gradients follow, and each subtree's
tally and row counts. The rows of sparse tables follow. Then come the gradients, a chunk of each subtree in turn, which
is the order in which they are added.

A reply holds the slowest task and its time, the number of dropped replicas, whether this task is behind, the tally and
the row counts, and then the total and the rows. Within a host, gradients and totals are in shared memory instead.
"""

from __future__ import annotations

import math
import selectors
from collections.abc import Sequence
from time import monotonic, perf_counter

import numpy as np

from distnn.exchange import tree
from distnn.exchange.sums import Arrays, Sum, SumSpec, Total
from distnn.exchange.transport.channel import Channel, ChannelError, timeout_error, transfer
from distnn.exchange.transport.shared_memory import SharedRows, attach
from distnn.exchange.tree import CHUNK, Adder, Stream, Touched, subtrees
from distnn.kernels.selection import kth_largest

MAX_LAG_STEPS = 64  # These two limit the totals that are kept for late tasks.
MAX_LAG_BYTES = 256 << 20
_REQUEST_FIELDS = 3  # The numbers that come before the tallies.
_REPLY_FIELDS = 4
_SPIN_S = 2e-3  # A task that sleeps while the driver adds is woken late, and often on the other task's core.
_RECHECK_S = 0.1  # A selector does not report a socket that another thread closes.


class DriverSum(Sum):
    """A task's end of the sum. It takes over `channel`, whose other end belongs to an `Aggregator`."""

    def __init__(self, spec: SumSpec, hosted: Sequence[int], channel: Channel) -> None:
        super().__init__(spec, hosted)
        self._channel = channel
        self._step = 0
        self._request, tallies, self._counts = spec.header(_REQUEST_FIELDS, len(self._subtrees))
        self._tallies = list(tallies)
        self._reply, (self._total_tally,), self._total_counts = spec.header(_REPLY_FIELDS, 1)
        self._totals: list[np.ndarray] = []
        channel.name = "the driver"
        channel.timeout_s = 2 * spec.timeout_s  # The driver should give up first, as it knows who is missing.
        channel.send({"hosted": self.hosted})
        with SharedRows(len(self._subtrees), spec.sent_size, spec.wire_dtype, channel.local) as outbox:
            self._rows = list(outbox.array)
            if channel.local:
                outbox.share(channel)

    def skip(self) -> Total:
        if not self.behind:
            return super().skip()
        self._busy_s = perf_counter() - self._left_at
        return self._request_total(0.0, [], None)

    def close(self) -> None:
        self._channel.close()

    def _exchange(self, gradients: Arrays, tallies: Arrays, touched: list[Touched]) -> Total:
        self._add_tallies(tallies, self._tallies)
        sums = self._add_subtrees(gradients, self._rows)
        if not self._channel.local:
            chunks = [s[at : at + CHUNK] for at in range(0, self.spec.sent_size, CHUNK) for s in sums]
            return self._request_total(self._busy_s, touched, chunks)
        for subtree_sum, row in zip(sums, self._rows):
            if subtree_sum is not row:
                row[:] = subtree_sum
        return self._request_total(self._busy_s, touched, [])

    def _request_total(self, busy_s: float, touched: list[Touched], chunks: list[np.ndarray] | None) -> Total:
        """Sends a request and waits for the reply. `chunks` is None if the task skips this step."""
        channel, spec = self._channel, self.spec
        if not self._totals:
            self._totals = list(self._open_totals())
        total = self._totals[self._step % len(self._totals)]
        self._request[:_REQUEST_FIELDS] = self._step, busy_s, chunks is not None
        reply = [self._reply] if channel.local else [self._reply, total]
        self._counts[:] = tree.counts(touched) or 0
        request = [self._request, *tree.buffers(touched), *(chunks or ())]
        transfer({channel: request}, {channel: reply}, channel.timeout_s, _SPIN_S if channel.local else 0)
        merged: Touched = ()
        if spec.widths:
            [merged] = tree.allocate(self._total_counts, spec.widths)
            channel.read(*tree.buffers([merged]))
        self._step += 1
        last, last_s, dropped, behind = self._reply[:_REPLY_FIELDS].tolist()
        self.behind = bool(behind)
        return self._finish(total, self._total_tally.copy(), int(last), last_s, int(dropped), merged)

    def _open_totals(self) -> np.ndarray:
        kept = self._channel.receive().message["kept"]
        if self._channel.local:
            return attach(self._channel, kept, self.spec.sent_size, self.spec.wire_dtype)
        return np.empty((1, self.spec.sent_size), self.spec.wire_dtype)


class DropRule:
    """Sets how long the driver waits for late tasks, so that about `drop_percentage` of the gradients are left out.

    Both percentages are fractions of 1. A step never leaves out more than `max_drop_percentage` of the replicas, and
    the time limit starts once the others have arrived. There is no limit for the first `warmup + window` steps. After
    that, it is recomputed at the end of each `window` from the delays in that window.
    """

    def __init__(
        self, drop_percentage: float, max_drop_percentage: float = 0.5, window: int = 100, warmup: int = 200
    ) -> None:
        if not 0 <= drop_percentage <= max_drop_percentage < 1:
            raise ValueError(
                f"drop_percentage is {drop_percentage}, but it is a fraction from 0 to max_drop_percentage "
                f"({max_drop_percentage}), which is below 1. For 4%, pass 0.04."
            )
        self.drop_percentage = drop_percentage
        self.max_drop_percentage = max_drop_percentage
        self.limit_s = math.inf
        self._window = window
        self._step = -warmup
        self._delays_ns: list[int] = []
        self._dropped = 0

    def quorum(self, replicas: int) -> int:
        """Returns how many replicas a step must include."""
        return replicas - _floor(self.max_drop_percentage * replicas)

    def observe(self, delays_s: list[float], dropped: int) -> None:
        """Records a step: how long after the quorum each of its replicas arrived, and how many were left out."""
        self._step += 1
        if self._step <= 0:
            return
        self._delays_ns += [round(1e9 * delay_s) for delay_s in delays_s]
        self._dropped += dropped
        if self._step % self._window == 0:
            times = np.array(self._delays_ns, np.int64)
            allowed = _floor(self.drop_percentage * (len(times) + self._dropped)) - self._dropped
            if allowed > 0:
                self.limit_s = kth_largest(times, 0, len(times) - 1, allowed) / 1e9
            else:
                self.limit_s = 1.01 * max(self.limit_s, 1e-4)  # From 0 it would never grow.
            self._delays_ns, self._dropped = [], 0


def _floor(count: float) -> int:
    return math.floor(count + 1e-9)  # 0.29 * 100 is just under 29.


class _Task:
    """The driver's connection to one task, with that task's latest request."""

    def __init__(self, index: int, channel: Channel, spec: SumSpec) -> None:
        self.index = index
        self.channel = channel
        self.hosted = channel.receive().message["hosted"]
        self.firsts = [subtree.start for subtree in subtrees(self.hosted, spec.replicas)]
        self.request, self.tallies, self.counts = spec.header(_REQUEST_FIELDS, len(self.firsts))
        self.touched: list[Touched] = []
        self.step = -1  # The step of its latest request.
        self.terms: Sequence[np.ndarray | Stream]
        if channel.local:
            self.terms = list(attach(channel, len(self.firsts), spec.sent_size, spec.wire_dtype))
        else:
            self.terms = [self._read_bfloat16 if spec.compression else self._read] * len(self.firsts)

    def _read(self, spare: np.ndarray) -> np.ndarray:
        self.channel.read(spare)
        return spare

    def _read_bfloat16(self, spare: np.ndarray) -> np.ndarray:
        return self._read(np.empty(len(spare), np.uint16))


class _Result:
    """The buffers that hold one step's sums, ready to send."""

    def __init__(self, spec: SumSpec, total: np.ndarray) -> None:
        self.reply, (self.tally,), self.counts = spec.header(_REPLY_FIELDS, 1)
        self.total = total
        self.rows: list[np.ndarray] = []

    def buffers(self, channel: Channel) -> list[np.ndarray]:
        return [self.reply, *self.rows] if channel.local else [self.reply, self.total, *self.rows]


class _TaskAdder:
    """Adds what a given set of tasks has sent, in the tree's order."""

    def __init__(self, tasks: Sequence[_Task]) -> None:
        nodes = (node for task in tasks for node in zip(task.firsts, task.terms, task.tallies))
        firsts, self._terms, self._tallies = zip(*sorted(nodes, key=lambda node: node[0]))
        self._adder, self._tally_adder = Adder(firsts), Adder(firsts, np.float64)
        self._tasks, self._firsts = tasks, firsts

    def add(self, result: _Result) -> None:
        self._adder.add(self._terms, result.total)
        self._tally_adder.add(self._tallies, result.tally)
        if len(result.counts):
            by_first = {first: term for task in self._tasks for first, term in zip(task.firsts, task.touched)}
            merged = [tree.merge(self._firsts, [by_first[first] for first in self._firsts])]
            result.counts[:], result.rows = tree.counts(merged), tree.buffers(merged)


class Aggregator:
    """Adds what the tasks send, on the thread that calls `run`. It takes over `channels`, one for each task.

    It holds the total and one chunk for each level of the tree, however many replicas there are. With `drop`, it
    continues without late tasks, and keeps a bounded number of past totals from which they catch up.
    """

    def __init__(self, spec: SumSpec, channels: Sequence[Channel], drop: DropRule | None = None) -> None:
        self._spec = spec
        self._channels = list(channels)
        self._drop = drop
        self._kept = min(max(MAX_LAG_BYTES // max(4 * spec.sent_size, 1), 2), MAX_LAG_STEPS) if drop else 1
        self._step = 0
        self._closed = False
        self._departures: list[str] = []  # Messages only: a traceback would keep the shared memory alive.
        for index, channel in enumerate(channels):
            channel.name = f"task {index} ({channel.name})"
            channel.timeout_s = spec.timeout_s

    def run(self) -> None:
        """Serves until every task has left, or until `close`. It waits without limit while no task is in a step.

        Raises ChannelError, naming the task, if one leaves or is silent for `timeout_s` while another continues.
        """
        try:
            with selectors.DefaultSelector() as selector:
                self._serve(selector)
        except (OSError, ValueError):  # A selector raises either for a closed socket.
            if not self._closed:
                raise
        finally:
            self.close()

    def close(self) -> None:
        """Ends the sum for all tasks. Any thread may call this."""
        self._closed = True
        for channel in self._channels:
            channel.close()

    def _serve(self, selector: selectors.BaseSelector) -> None:
        spec = self._spec
        tasks = [_Task(index, channel, spec) for index, channel in enumerate(self._channels)]
        spec.check_cover(task.hosted for task in tasks)
        with SharedRows(self._kept, spec.sent_size, spec.wire_dtype, any(c.local for c in self._channels)) as totals:
            for task in tasks:
                task.channel.send({"kept": self._kept})
                if task.channel.local:
                    totals.share(task.channel)
                selector.register(task.channel.fd, selectors.EVENT_READ, task)
        kept = [_Result(spec, total) for total in totals.array]
        everyone = _TaskAdder(tasks)
        while arrived := self._gather(selector, tasks, kept):
            result = kept[self._step % self._kept]
            late = [task for task in tasks if task.step < self._step]
            (_TaskAdder(arrived) if late else everyone).add(result)
            last_s, last = max((task.request.item(1), task.index) for task in arrived)
            if late and self._drop:
                last_s, last = last_s + self._drop.limit_s, late[0].index
            result.reply[:_REPLY_FIELDS] = last, last_s, sum(len(task.hosted) for task in late), False
            self._reply_to(arrived, result)
            for task in arrived:
                if not task.channel.local:
                    selector.register(task.channel.fd, selectors.EVENT_READ, task)
            self._step += 1

    def _gather(self, selector: selectors.BaseSelector, tasks: list[_Task], kept: list[_Result]) -> list[_Task]:
        """Waits for this step's requests. Returns the tasks that were in time, or nothing if all have left."""
        spec, drop = self._spec, self._drop
        arrived: list[_Task] = []
        delays_s: list[float] = []  # One for each replica.
        quorum = drop.quorum(spec.replicas) if drop else spec.replicas
        give_up_at = quorum_at = math.inf
        # These tasks may still be reading the total that this step's will overwrite.
        laggards = {task for task in tasks if task.step <= self._step - self._kept}
        while len(arrived) < len(tasks):
            if self._closed or len(self._departures) == len(tasks):
                return []
            if arrived and self._departures:
                raise ChannelError(self._departures[0])
            go_on_at = quorum_at + drop.limit_s if drop and not laggards else math.inf
            ready = selector.select(min(max(go_on_at - monotonic(), 0), _RECHECK_S))
            now = monotonic()
            for key, _ in ready:
                laggards.discard(key.data)
                if self._take_request(selector, key.data, kept):
                    arrived.append(key.data)
                    delays_s += [max(now - quorum_at, 0.0)] * len(key.data.hosted)
                    give_up_at = now + spec.timeout_s
                    quorum_at = min(quorum_at, now) if len(delays_s) >= quorum else math.inf
            if not ready and now >= go_on_at:
                break
            if not ready and now >= give_up_at:
                raise timeout_error((task.channel for task in tasks if task.step < self._step), spec.timeout_s)
        if drop:
            drop.observe(delays_s, spec.replicas - len(delays_s))
        return arrived

    def _take_request(self, selector: selectors.BaseSelector, task: _Task, kept: list[_Result]) -> bool:
        """Reads a request, and returns whether it is for this step. One for an earlier step is answered at once."""
        channel = task.channel
        try:
            channel.read(task.request)
        except ChannelError as error:  # Between steps, this is also how a task finishes.
            selector.unregister(channel.fd)
            self._departures.append(str(error))
            return False
        task.step += 1
        step, _, has_gradients = task.request[:_REQUEST_FIELDS].tolist()
        if step != task.step or step > self._step:
            raise ChannelError(f"{channel.name} is at step {step:g}, but should be at step {task.step}.")
        if self._spec.widths:
            task.touched = tree.allocate(task.counts, self._spec.widths)
            channel.read(*tree.buffers(task.touched))
        if step == self._step:
            if not channel.local:
                selector.unregister(channel.fd)  # Its gradients stay unread until all tasks have arrived.
            return True
        if has_gradients and not channel.local:
            discarded: np.ndarray = np.empty(CHUNK, self._spec.wire_dtype)
            left = len(task.firsts) * self._spec.sent_size
            channel.read(*(discarded[: left - at] for at in range(0, left, CHUNK)))
        result = kept[task.step % self._kept]
        result.reply[_REPLY_FIELDS - 1] = task.step + 1 < self._step
        self._reply_to([task], result)
        return False

    def _reply_to(self, tasks: list[_Task], result: _Result) -> None:
        transfer({task.channel: result.buffers(task.channel) for task in tasks}, {}, self._spec.timeout_s)
