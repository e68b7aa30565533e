"""Plans a sum among tasks in a logarithmic number of rounds, for any number of tasks, in the tree's order.

The tasks are split into up to `RADIX` teams of neighbours, each team again, and so on down to single tasks. Neighbours
on one host are split last, and so add first. The rounds go from the smallest teams up. After a team's round, each
member owns an equal slice of the gradient, and has there the sums of the largest whole subtrees that the team hosts.
Only whole subtrees are ever added, so the grouping changes no bit. The total then returns through the same rounds,
backwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from itertools import groupby, pairwise
from typing import NamedTuple

from distnn.exchange.tree import subtrees

RADIX = 4  # A round costs a network latency, and a message somewhat less. So few rounds of three messages are quickest.
ONE_ROUND_ELEMENTS = 1 << 17  # Up to this many from all its peers, adding everything is faster than a second round.

_Share = tuple[Fraction, Fraction]  # A part of the gradient. As fractions, parts overlap whatever its size.


class Link(NamedTuple):
    """A part of the gradient that passes between this task and another, which is in the round's `team`.

    For each team, one link to a task `carries_rows`: the rows of sparse tables, which are not sliced.
    """

    task: int
    team: int
    part: slice
    carries_rows: bool


class Round(NamedTuple):
    """One task's view of a round. `teams` has each team's subtrees, and `joined` those that they add up to."""

    teams: list[list[range]]
    sizes: list[int]  # The number of tasks in each team.
    team: int
    joined: list[range]
    sends: list[Link]
    receives: list[Link]  # From a task itself too, for the part that it keeps.


def has_one_round(size: int, tasks: int) -> bool:
    """Returns whether every task adds the whole gradient, so that no total has to return."""
    return tasks <= RADIX and size * (tasks - 1) <= ONE_ROUND_ELEMENTS


def rounds_of(task: int, hosted: Sequence[Sequence[int]], hosts: Sequence[str], size: int) -> list[Round]:
    """Returns the rounds of a task, given every task's replicas and host."""
    replicas, rounds = sum(map(len, hosted)), []
    is_whole = has_one_round(size, len(hosted))

    def subtrees_of(tasks: Sequence[int]) -> list[range]:
        return subtrees([replica for each in tasks for replica in hosted[each]], replicas)

    def part(first: _Share, second: _Share) -> slice:
        return slice(int(size * max(first[0], second[0])), int(size * min(first[1], second[1])))

    def shares_after(tasks: Sequence[int]) -> dict[int, _Share]:
        if len(tasks) == 1:
            return {tasks[0]: (Fraction(0), Fraction(1))}
        teams = [[each] for each in tasks] if is_whole else _split(tasks, hosts)
        before = list(map(shares_after, teams))
        old = {each: share for shares in before for each, share in shares.items()}
        # In the order of their old slices, the new ones overlap those of few other tasks.
        order = sorted(tasks, key=lambda each: sum(old[each]))
        new = (
            old
            if is_whole
            else {each: (Fraction(i, len(order)), Fraction(i + 1, len(order))) for i, each in enumerate(order)}
        )
        if task in tasks:
            team_of = {each: number for number, team in enumerate(teams) for each in team}

            def link(other: int, held: _Share, wanted: _Share) -> Link:
                return Link(other, team_of[other], part(held, wanted), held[0] <= wanted[0])

            sends = [
                link(each, old[task], new[each]) for each in tasks if each != task and _overlap(old[task], new[each])
            ]
            receives = [link(each, old[each], new[task]) for each in tasks if _overlap(old[each], new[task])]
            nodes, sizes = list(map(subtrees_of, teams)), list(map(len, teams))
            rounds.append(Round(nodes, sizes, team_of[task], subtrees_of(tasks), sends, receives))
        return new

    shares_after(sorted(range(len(hosted)), key=lambda each: hosted[each][0]))
    return rounds


def _split(tasks: Sequence[int], hosts: Sequence[str]) -> list[list[int]]:
    units = [list(run) for _, run in groupby(tasks, hosts.__getitem__)]
    units = units if len(units) > 1 else [[task] for task in tasks]
    count = min(RADIX, len(units))
    bounds = [len(units) * team // count for team in range(count + 1)]
    return [[task for unit in units[start:stop] for task in unit] for start, stop in pairwise(bounds)]


def _overlap(first: _Share, second: _Share) -> bool:
    return first[0] < second[1] and second[0] < first[1]
