"""The "peer" sum: the tasks add the gradient among themselves, slice by slice, in the rounds of `schedule`.

In a round a task sends each partner a float64 header, and that partner's slice of its team's subtrees. The header has
the step, the team's slowest task with its working time, and the subtrees' tallies and row counts. Within a host the
slices are in shared memory, and only the header, or on the way back one byte, is sent. The rows of sparse tables travel
whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distnn.exchange import tree
from distnn.exchange.mesh import Mesh
from distnn.exchange.schedule import Link, Round, has_one_round, rounds_of
from distnn.exchange.sums import Arrays, Sum, SumSpec, Total
from distnn.exchange.transport.auth import Address, Credentials
from distnn.exchange.transport.channel import SPIN_S, Channel, ChannelError, transfer
from distnn.exchange.transport.shared_memory import SharedRows, attach
from distnn.exchange.tree import Adder, Touched

_STEP, _LAST, _LAST_S, _HEADER_FIELDS = range(4)  # The numbers that come before the tallies.


class Unreachable(ChannelError):
    """The tasks could not connect to each other."""


class PeerSum(Sum):
    """A task's end of the sum. It listens at `address` until `join` has connected the tasks."""

    def __init__(
        self,
        spec: SumSpec,
        hosted: Sequence[int],
        credentials: Credentials,
        host: str,
        shared_memory: bool = True,
        bind_host: str | None = None,
    ) -> None:
        super().__init__(spec, hosted)
        self._mesh = Mesh(credentials, host, bind_host, spec.timeout_s, shared_memory)
        self.address = self._mesh.address
        self._step = 0

    def join(self, task: int, tasks: int, root: Address) -> None:
        """Connects to the other tasks. Every task calls this once, with its own index and the `address` of task 0."""
        try:
            members = self._mesh.meet(task, tasks, Address(*root), self.hosted)
            hosted, hosts = [each["about"] for each in members], [Address(*each["address"]).host for each in members]
            self.spec.check_cover(hosted)
            rounds = rounds_of(task, hosted, hosts, self.spec.sent_size)
            self._mesh.join(task, {link.task for each in rounds for link in each.sends + each.receives} - {task})
            self._allocate(task, rounds, has_one_round(self.spec.sent_size, tasks))
        except ChannelError as error:
            self.close()
            raise Unreachable(str(error)) from error
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._mesh.close()

    def _allocate(self, task: int, rounds: list[Round], is_whole: bool) -> None:
        """Sets up the buffers of a step: the rows that go into each round, and the total that comes out of the last."""
        spec, channels = self.spec, self._mesh.channels
        # Without a way back, a task may write the next step's gradient while a peer still reads this one's.
        self._copies, self._task = 2 if is_whole else 1, task
        self._rounds = [_Round(spec, task, each, channels, self._copies) for each in rounds]
        self._rows = self._rounds[0].rows if rounds else [list(np.empty((1, spec.sent_size), spec.wire_dtype))] * 2
        self._final = _Header(spec, 1)
        self._header = self._rounds[0].header if rounds else self._final
        is_returned = [each.is_local and not is_whole for each in self._rounds]
        with SharedRows(1, spec.sent_size, spec.wire_dtype, any(is_returned)) as memory:
            (self._total,) = memory.array
            self._ways_back = [] if is_whole else [each.way_back(memory) for each in reversed(self._rounds)]

    def _exchange(self, gradients: Arrays, tallies: Arrays, touched: list[Touched]) -> Total:
        copy, header = self._step % self._copies, self._header
        header.numbers[:_HEADER_FIELDS] = self._step, self._task, self._busy_s
        self._add_tallies(tallies, header.tallies)
        sums = self._add_subtrees(gradients, self._rows[copy])
        try:
            for current, following in zip(self._rounds, [*self._rounds[1:], None]):
                header, rows = (following.header, following.rows[0]) if following else (self._final, [self._total])
                touched = current.add(sums, touched, copy, header, rows)
                sums = rows
            for sends, receives, shared in self._ways_back:
                transfer(sends, receives, self.spec.timeout_s, SPIN_S)
                for part, theirs in shared:
                    part[:] = theirs
        except ChannelError:
            self.close()
            raise
        self._step += 1
        last, last_s = int(header.numbers[_LAST]), header.numbers.item(_LAST_S)
        return self._finish(sums[0], header.tallies[0].copy(), last, last_s, 0, touched[0] if touched else ())


class _Header:
    def __init__(self, spec: SumSpec, subtrees: int) -> None:
        self.numbers, tallies, self.counts = spec.header(_HEADER_FIELDS, subtrees)
        self.tallies = list(tallies)


class _Addition(NamedTuple):
    """Makes one joined subtree from some of the teams' subtrees, which are given by (team, place) in `terms`."""

    terms: list[tuple[int, int]]
    firsts: list[int]
    adder: Adder
    tally_adder: Adder


class _Round:
    """The buffers and the work of one round. `rows` has `copies` sets of a row for each subtree of this task's team."""

    def __init__(self, spec: SumSpec, task: int, plan: Round, channels: dict[int, Channel], copies: int) -> None:
        self._spec, self._plan, self._channels = spec, plan, channels
        self._receives = [link for link in plan.receives if link.task != task]
        self._partners = sorted({link.task for link in plan.sends + self._receives})  # One order avoids deadlock.
        self.is_local = any(channels[each].local for each in self._partners)
        self.header = _Header(spec, len(plan.teams[plan.team]))
        self._headers = {link.task: _Header(spec, len(plan.teams[link.team])) for link in self._receives}
        # Any member of a team has its tallies.
        self._speakers = {link.team: self._headers[link.task] for link in self._receives} | {plan.team: self.header}

        shape = self._shape(plan.team, copies)
        with SharedRows(*shape, self.is_local) as memory:
            self.rows = [list(rows) for rows in np.split(memory.array, copies)]
            for link in plan.sends:
                if channels[link.task].local:
                    memory.share(channels[link.task])
        held = {link.task: self._rows_of(link, copies) for link in self._receives}
        self._inboxes = {
            channels[link.task]: [
                self._headers[link.task].numbers,
                *([] if channels[link.task].local else held[link.task][0]),
            ]
            for link in self._receives
        }
        self._shared_parts = {(link.part.start, link.part.stop) for link in plan.sends if channels[link.task].local}

        # The owned slice is cut wherever its sender changes in any team.
        cuts = sorted({end for link in plan.receives for end in (link.part.start, link.part.stop)})
        self._pieces = []
        for piece in map(slice, cuts, cuts[1:]):
            links = [link for link in self._receives if link.part.start <= piece.start < link.part.stop]
            views = [
                {
                    link.team: [
                        row[piece.start - link.part.start : piece.stop - link.part.start]
                        for row in held[link.task][copy]
                    ]
                    for link in links
                }
                for copy in range(copies)
            ]
            self._pieces.append((piece, views))
        places = sorted(
            (each.start, team, place) for team, own in enumerate(plan.teams) for place, each in enumerate(own)
        )
        self._additions = []
        for subtree in plan.joined:
            inside = [each for each in places if each[0] in subtree]
            firsts, terms = [each[0] for each in inside], [each[1:] for each in inside]
            self._additions.append(_Addition(terms, firsts, Adder(firsts), Adder(firsts, np.float64)))

    def add(self, sums: Arrays, touched: list[Touched], copy: int, header: _Header, rows: Arrays) -> list[Touched]:
        """Exchanges slices of `sums`, writes the joined subtrees to `header` and `rows`, and returns sparse rows."""
        plan, channels, own = self._plan, self._channels, self.header
        own.counts[:] = tree.counts(touched)
        for subtree_sum, row in zip(sums, self.rows[copy]):
            if subtree_sum is not row:
                for start, stop in self._shared_parts:
                    row[start:stop] = subtree_sum[start:stop]
        sends = {
            channels[task]: [own.numbers] if channels[task].local else [own.numbers, *[each[part] for each in sums]]
            for task, _, part, _ in plan.sends
        }
        transfer(sends, self._inboxes, self._spec.timeout_s, SPIN_S)
        slowest = own.numbers
        for task, theirs in self._headers.items():
            if theirs.numbers.item(_STEP) != own.numbers.item(_STEP):
                steps = f"step {theirs.numbers[_STEP]:g}, not at step {own.numbers[_STEP]:g}"
                raise ChannelError(f"{channels[task].name} is at {steps}.")
            slowest = theirs.numbers if theirs.numbers.item(_LAST_S) > slowest.item(_LAST_S) else slowest
        header.numbers[:_HEADER_FIELDS] = slowest[:_HEADER_FIELDS]
        for piece, views in self._pieces:
            by_team = {plan.team: [each[piece] for each in sums], **views[copy]}
            for addition, row in zip(self._additions, rows):
                addition.adder.add([by_team[team][place] for team, place in addition.terms], row[piece])
        for addition, tally in zip(self._additions, header.tallies):
            addition.tally_adder.add([self._speakers[team].tallies[place] for team, place in addition.terms], tally)
        return self._merge(touched) if touched else touched

    def way_back(self, memory: SharedRows) -> tuple[Any, Any, list[tuple[np.ndarray, np.ndarray]]]:
        """Returns what to send and to receive of the total, and the parts to copy then from the partners' memory."""
        (total,), spec, signal = memory.array, self._spec, bytearray(1)
        sends, receives, shared = {}, {}, []
        for link in self._receives:
            channel = self._channels[link.task]
            sends[channel] = [signal if channel.local else total[link.part]]
            if channel.local:
                memory.share(channel)
        for link in self._plan.sends:
            channel = self._channels[link.task]
            receives[channel] = [signal if channel.local else total[link.part]]
            if channel.local:
                shared.append((total[link.part], attach(channel, 1, spec.sent_size, spec.wire_dtype)[0, link.part]))
        return sends, receives, shared

    def _shape(self, team: int, copies: int) -> tuple[int, int, type]:
        """Only a single task's sums are compressed, so that each gradient is rounded once on its way."""
        dtype = self._spec.wire_dtype if self._plan.sizes[team] == 1 else np.float32
        return copies * len(self._plan.teams[team]), self._spec.sent_size, dtype

    def _rows_of(self, link: Link, copies: int) -> list[list[np.ndarray]]:
        """Returns where the link's part of its sender's rows will be, for each copy."""
        (count, size, dtype), channel = self._shape(link.team, copies), self._channels[link.task]
        if not channel.local:
            return [list(np.empty((count // copies, link.part.stop - link.part.start), dtype))] * copies
        return [list(rows[:, link.part]) for rows in np.split(attach(channel, count, size, dtype), copies)]

    def _merge(self, own: list[Touched]) -> list[Touched]:
        plan, channels, widths = self._plan, self._channels, self._spec.widths
        carriers = [link for link in self._receives if link.carries_rows and link.team != plan.team]
        terms = {plan.team: own} | {
            link.team: tree.allocate(self._headers[link.task].counts, widths) for link in carriers
        }
        sends = {
            channels[link.task]: tree.buffers(own)
            for link in plan.sends
            if link.carries_rows and link.team != plan.team
        }
        transfer(
            sends,
            {channels[link.task]: tree.buffers(terms[link.team]) for link in carriers},
            self._spec.timeout_s,
            SPIN_S,
        )
        return [tree.merge(each.firsts, [terms[team][place] for team, place in each.terms]) for each in self._additions]
