"""Published transformers beside `transformers`, in float32: an epoch of fine-tuning, embedding, and generating."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack

import puzzle
from benchmarks import peaks
from benchmarks.report import printTable
from benchmarks.text_sides import CASES, DECODER, ENCODER, FORTUNES, LONGEST, NEW_TOKENS, SIDES, TRAINED_ON, fortunes
from benchmarks.worker import KEEP_FREED_MEMORY, Worker, medianMilliseconds, takeTurns
from puzzle.backends.cpu.threads import threadCount
from puzzle.modules import Linear

MODULE = "benchmarks.text_sides"


def floorSeconds(case: str, folder: str) -> float:
    """For each new token, one read of the weights in bfloat16; or else the Linear layers' work on the real tokens."""
    if case == "generate":
        weights: int = puzzle.models.pretrained(DECODER).numOfParams()
        return NEW_TOKENS * 2 * weights / peaks.bytesPerSecond(threadCount())
    texts, tokenizer = fortunes(folder)[0][: TRAINED_ON if case == "tune" else None], puzzle.models.tokenizer(ENCODER)
    tokens = sum(tokenizer([text], maxLength=LONGEST).size for text in texts)
    weights = sum(
        x.W.size for _, x in puzzle.models.pretrained(ENCODER)._walk() if isinstance(x, Linear) and not x.frozen
    )
    return float((6 if case == "tune" else 2) * tokens * weights / peaks.operationsPerSecond(threadCount()))


def timed(case: str, folder: str, rounds: int) -> dict[str, str]:
    with ExitStack() as stack:
        environments = {"puzzle": {}, "transformers": KEEP_FREED_MEMORY}
        sides = [stack.enter_context(Worker(MODULE, [side, case, folder], environments[side])) for side in SIDES]
        turns = takeTurns(sides, rounds)
    ours, theirs = map(medianMilliseconds, turns)
    return {
        "Case": CASES[case],
        "puzzle": f"{ours / 1000:.2f} s",
        "transformers": f"{theirs / 1000:.2f} s",
        "Speed-up": f"{theirs / ours:.2f}",
        "Floor": f"{floorSeconds(case, folder):.2f} s",
        "Peak MB": " and ".join(f"{results[-1]['peakBytes'] / 1e6:.0f}" for results in turns),
        "Check": " and ".join(f"{side.greeting['losses'][-1]:.6g}" for side in sides),
    }


def loaded(name: str) -> dict[str, str]:
    row = {"Model": name}
    for side in SIDES:
        output = subprocess.run([sys.executable, "-m", MODULE, side, "load", name], stdout=subprocess.PIPE, check=True)
        sizes = json.loads(output.stdout)
        row["float32 weights"] = f"{sizes['weights'] / 1e6:.0f} MB"
        row[side] = f"{sizes['growth'] / 1e6:.0f} MB ({sizes['growth'] / sizes['weights']:.2f} times)"
    return row


def main() -> None:
    known = [*CASES, "load"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.text", description=__doc__)
    parser.add_argument("cases", nargs="*", default=known, help=f"of {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fortunes", default=FORTUNES, help="the folder of Debian's package fortunes")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(known):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if {"tune", "embed"} & set(args.cases) and not os.path.isdir(args.fortunes):
        parser.error(f"there is no folder {args.fortunes}; install Debian's package fortunes")

    if rows := [timed(case, args.fortunes, args.rounds) for case in args.cases if case in CASES]:
        checks = "the held-out accuracy after two epochs, the sum of the embeddings, and the sum of the new ids"
        printTable(f"Medians of {args.rounds} rounds. The checks are {checks}", rows)
    if "load" in args.cases:
        printTable("What loading adds to the peak resident size", [loaded(ENCODER), loaded(DECODER)])


if __name__ == "__main__":
    main()
