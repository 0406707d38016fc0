"""A training step on one rank and on several, each of one thread, with the same whole batch. It needs the extra mpi."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

import puzzle
from benchmarks.cases import CASES
from benchmarks.report import milliseconds, printTable
from puzzle.cost import CrossEntropy
from puzzle.distributed import world
from puzzle.distributed.grid import findMpiexec
from puzzle.handlers import Trainer


def takeSteps(name: str, steps: int) -> None:
    """On every rank. Ranks that wait keep their cores busy, so the jobs take turns from start to end."""
    puzzle.seed(0)
    case, comm = CASES[name], world()
    net, optimizer, (batchsize, *sample) = case.build(), case.optimizer(), case.batchShape
    data = np.random.standard_normal((steps * batchsize, *sample)).astype(np.float32)
    labels = np.random.randint(net.dataShapeFrom(case.batchShape)[1], size=len(data))
    optimizer.setupOn(net)
    trainer = Trainer(net, CrossEntropy(), optimizer, batchsize=batchsize, comm=comm)
    trainer.train(data[: 2 * batchsize], labels[: 2 * batchsize])

    start = time.perf_counter()
    trainer.train(data, labels)
    middle = time.perf_counter()
    with comm._together():
        for _ in range(steps):
            trainer._stepTogether(1 / comm.size) if comm.size > 1 else optimizer.update()
    figures = {"step": 1000 * (middle - start) / steps, "update": 1000 * (time.perf_counter() - middle) / steps}
    if not comm.rank:
        print(json.dumps(figures | {"bytes": 4 * net.numOfParams()}))


def runJob(ranks: int, name: str, steps: int) -> dict[str, float]:
    worker = [sys.executable, "-m", "benchmarks.ranks", name, "--steps", str(steps), "--worker"]
    environment = {**os.environ, "PUZZLE_DEVICE": "cpu", "PUZZLE_NUM_THREADS": "1"}
    command = [str(findMpiexec()), "-n", str(ranks), *worker]
    return dict(json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout))


def compare(name: str, ranks: int, steps: int, rounds: int) -> dict[str, str]:
    turns = [[runJob(count, name, steps) for count in (1, ranks)] for _ in range(rounds)]
    one, many = ({key: statistics.median(x[side][key] for x in turns) for key in turns[0][0]} for side in (0, 1))
    return {
        "Net": name,
        "1 rank, ms": milliseconds(one["step"]),
        f"{ranks} ranks, ms": milliseconds(many["step"]),
        "Gain": f"{one['step'] / many['step']:.2f}x",
        "Gradients, MB": f"{many['bytes'] / 1e6:.1f}",
        "Update alone, ms": milliseconds(one["update"]),
        "Exchange and update, ms": milliseconds(many["update"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("net", nargs="?", choices=CASES, default="fashion", metavar="NET", help="(default: fashion)")
    parser.add_argument("--ranks", type=int, default=2, help="(default: 2)")
    parser.add_argument("--steps", type=int, default=50, help="in each turn (default: 50)")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each side (default: 5)")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.ranks - 1, args.steps, args.rounds) < 1:
        parser.error("expected at least two ranks, one step and one round")
    if findMpiexec() is None:
        parser.error('there is no mpiexec; run `pip install ".[mpi]"`')

    if args.worker:
        takeSteps(args.net, args.steps)
    else:
        printTable(f"Median of {args.rounds} turns", [compare(args.net, args.ranks, args.steps, args.rounds)])


if __name__ == "__main__":
    main()
