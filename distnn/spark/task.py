"""What runs on the executors.

A task that fails returns, and says why. If it raised, Spark would retry it in vain and drop its warm Python worker,
as it also does with one that leaves input unread.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

from pyspark import TaskContext

from distnn.data.loading import IncompleteShard, Piece, ShardLoader
from distnn.data.shards import Shard
from distnn.data.summary import Summary
from distnn.exchange import Address, ChannelError, DriverSum, LocalSum, PeerSum, Sum, SumSpec
from distnn.interop.torch_module import free_gpu_memory
from distnn.spark.broadcast import ModelBroadcast
from distnn.spark.ingest import spill_folder
from distnn.spark.link import DriverLink, Invitation
from distnn.spark.messages import Message, pack_error, pack_loss
from distnn.train.crew import Crew
from distnn.train.evaluation import Scores, score_shards
from distnn.train.loop import StepLoop
from distnn.train.replica import Cache


@dataclass(frozen=True)
class Assignment:
    """What each task of a launch is given."""

    invitation: Invitation
    model: ModelBroadcast  # With the Plan and the Snapshot to start from.
    summaries: list[Summary]
    tasks: int
    exchange: str
    spec: SumSpec


@dataclass(frozen=True)
class Absence:
    """Stands in the trained RDD for the Cache of a task that did not finish."""

    reason: str
    unreachable: bool = False


class _InputLost(Exception):
    """The stream of rows from the JVM broke off, as it does when Spark kills the task or cannot fetch a block."""


def train(assignment: Assignment, task: int, pieces: Iterator[Piece]) -> Iterator[Cache | Absence]:
    try:
        channel = assignment.invitation.connect("task", task)
    except ChannelError as error:
        result: Cache | Absence = Absence(str(error), unreachable=True)
    else:
        with closing(DriverLink(channel, task)) as link:
            result = _take_part(assignment, task, pieces, link)
    free_gpu_memory()
    deque(pieces, maxlen=0)
    yield result


def stand_by(invitation: Invitation, task: int, numbers: Iterable[int]) -> list[None]:
    """Holds a slot that has come free until the fit is ready to move onto it."""
    deque(numbers, maxlen=0)
    try:
        channel = invitation.connect("spare", task)
    except ChannelError:
        return []
    with closing(DriverLink(channel, task + 1)) as link:
        link.wait_for_dismissal()
    return []


def evaluate(
    model: ModelBroadcast, summary: Summary, replicas: int, task: int, pieces: Iterator[Piece]
) -> list[tuple[dict[int, Scores], Message | None]]:
    """The scores of this task's shards, or the error that kept it from them."""
    with ExitStack() as stack:
        try:
            [shards] = _load([summary], replicas, pieces, stack, lambda: None)
            stack.callback(free_gpu_memory)
            return [(_score(model, shards), None)]
        except _InputLost:
            raise
        except Exception as error:
            return [({}, pack_error(error, task))]


def _score(model: ModelBroadcast, shards: dict[int, Shard]) -> dict[int, Scores]:
    blueprint, recipe, weights = model.value()
    hosted = blueprint.scoring_replicas(shards, weights, recipe.loss)
    with Crew(list(shards), _cpus()) as crew:
        return score_shards(hosted, shards, recipe, crew)


def _take_part(assignment: Assignment, task: int, pieces: Iterator[Piece], link: DriverLink) -> Cache | Absence:
    try:
        if link.ask("join", {}).message["admitted"]:
            return _train(assignment, task, pieces, link)
    except _InputLost:
        raise
    except ChannelError as error:
        link.report("lost", pack_loss(error))
        return Absence(str(error))
    except Exception as error:
        link.report("error", pack_error(error, task))
        return Absence(f"Task {task} failed.")
    # A speculative copy must not succeed, or Spark would kill the task that it copies, nor fail over and over.
    link.wait_for_dismissal()
    raise RuntimeError(f"Another attempt of task {task} took part in the fit.")


def _train(assignment: Assignment, task: int, pieces: Iterator[Piece], link: DriverLink) -> Cache:
    with ExitStack() as stack:
        # pyspark hides a broken stream of rows as its end, so rows that are missing count as a loss, not as an error.
        try:
            training, *validation = _load(assignment.summaries, assignment.spec.replicas, pieces, stack, link.tick)
        except IncompleteShard as error:
            raise ChannelError(f"Task {task} did not get all of its rows. {error}") from None
        if not training or any(shards.keys() != training.keys() for shards in validation):
            raise ChannelError(f"Task {task} did not get all of its rows.")
        blueprint, plan, snapshot = assignment.model.value()
        loop = StepLoop(plan, blueprint, snapshot, training, validation[0] if validation else {})
        loop.run(_join_sum(assignment, task, list(training), link), link, _cpus())
    return loop.cache.released()


def _load(
    summaries: list[Summary], replicas: int, pieces: Iterator[Piece], stack: ExitStack, tick: Callable[[], None]
) -> list[dict[int, Shard]]:
    loaders = {summary.name: ShardLoader(summary, replicas, spill_folder()) for summary in summaries}
    while True:
        try:
            piece = next(pieces, None)
        except (EOFError, OSError) as error:
            raise _InputLost from error
        if piece is None:
            break
        tick()
        loaders[piece.name].add(piece)
    loaded = [loader.finish() for loader in loaders.values()]
    for shards in loaded:
        for shard in shards.values():
            stack.callback(shard.close)
    return loaded


def _join_sum(assignment: Assignment, task: int, hosted: list[int], link: DriverLink) -> Sum:
    spec, invitation = assignment.spec, assignment.invitation
    if assignment.tasks > 1 and assignment.exchange == "peer":
        peer = link.guard(PeerSum(spec, hosted, invitation.credentials, link.own_host))
        root = link.ask("ready", {"address": peer.address, "hosted": hosted}).message["root"]
        peer.join(task, assignment.tasks, Address(*root))
        return peer
    own = link.guard(
        DriverSum(spec, hosted, invitation.connect("sum", task)) if assignment.tasks > 1 else LocalSum(spec)
    )
    link.ask("ready", {"address": None, "hosted": hosted})
    return own


def _cpus() -> int:
    context = TaskContext.get()
    return context.cpus() if context else 1
