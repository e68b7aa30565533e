"""One fit through a list of faults, and the verdict on it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from chaos import leftovers, workload
from chaos.faults import Saboteur
from distnn import Trainer

HANG_S = 240  # Without a fault or a line of log. Every epoch and relaunch writes one, and both are limited in number.


def survive(faults, exchange, folder, executors=3, timeout_s=5):
    """What went wrong, in words; nothing if all is well. The driver's log is `folder/log`."""
    # Each batch is at most a step, and a fault may take some more to land, so the fit outlasts the faults.
    epochs = sum(fault.batches + 20 for fault in faults) // workload.STEPS_PER_EPOCH + 3
    _, expected = workload.fit(Trainer, epochs)
    settings = {"epochs": epochs, "exchange": exchange, "executors": executors, "timeout": timeout_s}
    (folder / "settings").write_text(json.dumps(settings | {"max_restarts": len(faults) + 10}))
    saboteur = Saboteur(folder)
    saboteur.plan(faults)
    problems = []
    try:
        for _ in range(1 + sum(fault.kind == "kill-driver" for fault in faults)):
            status = _run_driver(saboteur, folder)
            if status is None:
                return [f"The fit hung after {len(saboteur.fired())} faults."]
            if left := leftovers.lasting(lambda: leftovers.processes(folder)):
                problems.append(f"Processes outlived their driver: {'; '.join(map(_describe, left))}.")
                _kill_all(folder)
            if status != -signal.SIGKILL:
                break
    finally:
        _kill_all(folder)
    if status != 0:
        return [*problems, f"The run was lost: the driver ended with {status} after {len(saboteur.fired())} faults."]
    return problems + list(_judge(faults, saboteur.fired(), epochs, expected, folder))


def _judge(faults, fired, epochs, expected, folder):
    result = json.loads((folder / "result").read_text())
    if [record["kind"] for record in fired] != [*(fault.kind for fault in faults), "end"]:
        yield f"Of {len(faults)} faults, only {max(len(fired) - 1, 0)} fired and ended a task."
    if result["digest"] != expected:
        yield "The weights or scores differ from those of an undisturbed run."
    seen = result["epochs_seen"]
    if seen != list(range(epochs - len(seen) + 1, epochs + 1)):
        yield f"A callback saw the epochs {seen}."
    if len(files := os.listdir(folder / "checkpoints")) != 2:
        yield f"The checkpoint folder holds {files}."
    yield from (f"The fit left {what}." for what in result["left"])


def _run_driver(saboteur, folder):
    """The driver's exit status, or None if it hangs."""
    environment = os.environ | {leftovers.MARK: str(folder), "TMPDIR": str(folder)}
    with open(folder / "log", "ab") as log:
        command, root = [sys.executable, "-m", "chaos.driver", folder], Path(__file__).parents[1]
        driver = subprocess.Popen(command, cwd=root, env=environment, stdout=log, stderr=log)
    progress = None
    while progress != (progress := (len(saboteur.fired()), (folder / "log").stat().st_size)):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return driver.wait(HANG_S)
    driver.kill()
    driver.wait()
    return None


def _describe(pid):
    with contextlib.suppress(OSError):
        return f"{pid} {Path(f'/proc/{pid}/cmdline').read_text().replace(chr(0), ' ')[:80]}"
    return str(pid)


def _kill_all(folder):
    for pid in leftovers.processes(folder):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
