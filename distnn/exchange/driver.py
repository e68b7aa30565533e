"""A task's end of the "driver" sum: it hands its subtrees to the Aggregator, and gets the total back.

A request is float64: the step, the task's working time, whether gradients follow, and each subtree's tally and row
counts. The rows of sparse tables follow, then the gradients a chunk at a time, each subtree's in turn, which is the
order in which they are added. A reply is the last task and its time, the dropped replicas, whether this task is behind,
the tally and the row counts, then the total and the rows. Within a host, gradients and totals lie in shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from distnn.exchange import rows
from distnn.exchange.channel import Channel
from distnn.exchange.memory import SharedRows, borrow
from distnn.exchange.rows import Touched
from distnn.exchange.sums import Sum, SumSpec, Total
from distnn.exchange.transfer import transfer
from distnn.exchange.tree import CHUNK
from distnn.kernels.bfloat16 import expand

REQUEST_FIELDS = 3
REPLY_FIELDS = 4


class DriverSum(Sum):
    """Takes over `channel`, whose other end goes to an Aggregator."""

    def __init__(self, spec: SumSpec, hosted: Sequence[int], channel: Channel) -> None:
        super().__init__(spec, hosted)
        self._channel = channel
        self._step = 0
        self._request = np.zeros(REQUEST_FIELDS + len(self._subtrees) * spec.header_size)
        tallies, self._counts = spec.split(self._request[REQUEST_FIELDS:], len(self._subtrees))
        self._tallies = list(tallies)
        self._reply = np.zeros(REPLY_FIELDS + spec.header_size)
        (self._total_tally,), self._total_counts = spec.split(self._reply[REPLY_FIELDS:], 1)
        self._totals: list[np.ndarray] = []
        self._expanded = np.empty(spec.size, np.float32)
        channel.name = "the driver"
        channel.timeout_s = 2 * spec.timeout_s  # The driver should give up first, as it knows who is missing.
        channel.send({"hosted": self.hosted})
        with SharedRows(len(self._subtrees), spec.size, spec.wire_dtype, channel.local) as outbox:
            self._rows = list(outbox.array)
            if channel.local:
                outbox.lend(channel)

    def skip(self) -> Total:
        if not self.behind:
            return super().skip()
        return self._timed(perf_counter(), self._ask(0.0, [], None))

    def close(self) -> None:
        self._channel.close()

    def _exchange(
        self, gradients: Sequence[np.ndarray], tallies: Sequence[np.ndarray], touched: list[Touched], busy_s: float
    ) -> tuple:
        self._add_tallies(tallies, self._tallies)
        sums = self._add_subtrees(gradients, self._rows)
        if not self._channel.local:
            chunks = [s[at : at + CHUNK] for at in range(0, self.spec.size, CHUNK) for s in sums]
            return self._ask(busy_s, touched, chunks)
        for subtree_sum, row in zip(sums, self._rows):
            if subtree_sum is not row:
                row[:] = subtree_sum
        return self._ask(busy_s, touched, [])

    def _ask(self, busy_s: float, touched: list[Touched], chunks: list[np.ndarray] | None) -> tuple:
        channel, spec = self._channel, self.spec
        if not self._totals:
            self._totals = list(self._find_totals())
        total = self._totals[self._step % len(self._totals)]
        self._request[:REQUEST_FIELDS] = self._step, busy_s, chunks is not None
        reply = [self._reply] if channel.local else [self._reply, total]
        self._counts[:] = rows.counts(touched) or 0
        request = [self._request, *rows.buffers(touched), *(chunks or ())]
        transfer({channel: request}, {channel: reply}, channel.timeout_s)
        merged: Touched = ()
        if spec.widths:
            [merged] = rows.allocate(self._total_counts, spec.widths)
            channel.read(*rows.buffers([merged]))
        self._step += 1
        last, last_s, dropped, behind = self._reply[:REPLY_FIELDS].tolist()
        self.behind = bool(behind)
        gradient = expand(total, self._expanded) if spec.compression else total
        return gradient, self._total_tally.copy(), int(last), last_s, int(dropped), merged

    def _find_totals(self) -> np.ndarray:
        kept = self._channel.receive().message["kept"]
        if self._channel.local:
            return borrow(self._channel, kept, self.spec.size, self.spec.wire_dtype)
        return np.empty((1, self.spec.size), self.spec.wire_dtype)
