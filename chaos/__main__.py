"""Run seeded random faults through fits on executor processes, and compare each fit with an undisturbed one."""

import argparse
import logging
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from chaos.campaign import survive
from chaos.faults import KINDS, draw_faults


def main():
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="in all, shared among the exchanges (default: 100)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--exchanges", nargs="+", choices=["driver", "peer"], default=["driver", "peer"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--executors", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=5, help="the fits' timeout, in seconds (default: 5)")
    args = parser.parse_args()
    logging.getLogger("distnn").setLevel(logging.ERROR)  # Of the undisturbed runs.
    failed = False
    for turn, exchange in enumerate(args.exchanges):
        count = len(range(turn, args.faults, len(args.exchanges)))
        faults = draw_faults(count, f"{args.seed} {exchange}", {kind: KINDS[kind] for kind in args.kinds})
        folder = Path(tempfile.mkdtemp(prefix="distnn-chaos-"))
        kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(fault.kind for fault in faults).most_common())
        print(f"{exchange}: {count} faults ({kinds}). Log: {folder / 'log'}", flush=True)
        problems = survive(faults, exchange, folder, args.executors, args.timeout)
        for line in problems or ["Every fault fired, the bits are the same, and nothing is left."]:
            print(f"{exchange}: {line}", flush=True)
        failed |= bool(problems)
        if not problems:
            shutil.rmtree(folder)
    return failed


if __name__ == "__main__":
    sys.exit(main())
