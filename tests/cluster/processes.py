"""A backend whose tasks are plain processes. They are forked from a warm server, so a launch takes milliseconds."""

import functools
import multiprocessing
import threading
from contextlib import closing

import cloudpickle

from distnn.cluster import worker
from distnn.cluster.backend import TaskFailure
from distnn.cluster.connected import ConnectedBackend, ExchangeSettings
from distnn.cluster.coordinator import coordinate
from distnn.cluster.worker import Task, Unfinished
from distnn.data.ranking import round_robin
from distnn.data.readers import read_rows
from distnn.data.shards import Piece
from distnn.exchange import Credentials, Listener
from distnn.train.config import Resources
from distnn.train.state import average
from distnn.train.trainer import BaseTrainer

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.cluster.warm_up"])


class Slots:
    """A cluster's slots. Whoever holds one of `free` has it, be that a task or a test that plays another job."""

    def __init__(self, count):
        self.count, self.free, self.running = count, threading.Semaphore(count), set()


def _run_task(call, results):
    results.send_bytes(cloudpickle.dumps(cloudpickle.loads(call)()))


class ProcessJob:
    """Runs each call in a process of its own, as soon as a slot is free."""

    def __init__(self, slots, calls, on_end=lambda: None):
        self._slots, self._processes, self._results = slots, set(), [None] * len(calls)
        self._cancelled, self._ended = threading.Event(), threading.Event()
        threads = [threading.Thread(target=self._run, args=each) for each in enumerate(map(cloudpickle.dumps, calls))]

        def run_all():
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            self._ended.set()
            on_end()

        threading.Thread(target=run_all).start()

    def _run(self, number, call):
        while not self._slots.free.acquire(timeout=0.01):
            if self._cancelled.is_set():
                return
        ours, theirs = CONTEXT.Pipe(duplex=False)
        process = CONTEXT.Process(target=_run_task, args=(call, theirs))
        process.start()
        theirs.close()
        self._processes.add(process)
        self._slots.running.add(process)
        try:
            while not self._cancelled.is_set():
                if ours.poll(0.01):
                    self._results[number] = cloudpickle.loads(ours.recv_bytes())
                    break
        except EOFError:
            self._cancelled.set()  # As in Spark, a task that dies fails the job.
        finally:
            process.kill()
            process.join()
            self._slots.running.remove(process)
            self._slots.free.release()

    def wait(self, timeout_s):
        return self._ended.wait(timeout_s)

    def running_tasks(self):
        return len(self._processes & self._slots.running)

    def result(self):
        if None in self._results:
            raise TaskFailure("A task's process died.")
        if unfinished := [each for each in self._results if isinstance(each, Unfinished)]:
            return unfinished[0]
        extras = {index: own for each in self._results for index, own in each.items()}
        return [average(arrays) for arrays in zip(*(extras[index] for index in sorted(extras)))]

    def cancel(self):
        self._cancelled.set()
        self._ended.wait()


def _train(number, pieces, assignment, work):
    result = worker.train(Task(number, iter(pieces)), assignment, functools.partial(cloudpickle.loads, work))
    if isinstance(result, Unfinished):
        return result
    return {index: replica.extra_parameters() for index, replica in result.replicas.items()}


class ProcessBackend(ConnectedBackend):
    def __init__(self, slots, settings):
        super().__init__(settings)
        self._slots, self._sets = slots, []

    def shard(self, rows, name, replicas):
        self._sets.append(read_rows(rows, name))
        return self._sets[-1].summary

    def summaries(self, replicas):
        self._pieces = [Piece(rows.summary.name, replica) for rows in self._sets for replica in range(replicas)]
        for rows in self._sets:
            self._pieces += round_robin(rows.summary.name, rows.block, rows.order, 0, replicas)
        return [rows.summary for rows in self._sets]

    def pieces(self, task, tasks):
        return [piece for piece in self._pieces if piece.replica % tasks == task]

    def listen(self, timeout_s):
        credentials = Credentials.create()
        return Listener(credentials, "127.0.0.1", timeout_s=timeout_s), credentials

    def slots(self):
        return self._slots.count

    def resources(self, tasks):
        return Resources(self._slots.count, tasks, 1)

    def placement_s(self):
        return 0.5

    def obstacle(self):
        return "a slot: other tasks of this application hold them all."

    def is_busy(self):
        return not self._slots.free._value

    def submit(self, assignment, work, on_end):
        tasks, work = assignment.tasks, cloudpickle.dumps(work)
        calls = [functools.partial(_train, task, self.pieces(task, tasks), assignment, work) for task in range(tasks)]
        return ProcessJob(self._slots, calls, on_end)

    def reserve_slots(self, info, tasks, replicas):
        calls = [functools.partial(worker.hold_slot, info, number) for number in range(replicas - tasks)]
        return ProcessJob(self._slots, calls)


class ProcessTrainer(BaseTrainer):
    """What `SparkTrainer` is to Spark. `slots` is a count, or the `Slots` that several fits share."""

    def __init__(
        self, *arguments, slots=2, exchange="driver", drop_percentage=0, timeout=60, max_restarts=10, **options
    ):
        super().__init__(*arguments, **options)
        self.slots = Slots(slots) if isinstance(slots, int) else slots
        self._settings, self._limits = ExchangeSettings(exchange, None, drop_percentage), (timeout, max_restarts)

    def fit(self, data, epochs=1, validation=None):
        start = self._start(epochs, self.slots.count, validation is not None)
        with closing(ProcessBackend(self.slots, self._settings)) as backend:
            training = backend.shard(data, "training", start.snapshot.replicas)
            held_out = validation and backend.shard(validation, "validation", start.snapshot.replicas)
            return self._fit(start, training, held_out, lambda run: coordinate(run, backend, *self._limits))
