"""Damages valid files, and runs their readers under a cap on time and memory.

    @fuzz(40)
    @given(mutations(VALID))
    def test_damage_is_reported(sandbox, content):
        sandbox.run(read, content)

The fixture `sandbox` is in conftest.py. `read` runs in another process, so it must be a module-level function.
"""

import faulthandler
import multiprocessing
import os
import sys
import traceback
import warnings
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st

from puzzle.errors import PuzzleError

SECONDS = 20  # Far above any honest read, so that a busy machine fails nothing.
MEGABYTES = 512

EDGES = [0, 1, 2**7, 2**8 - 1, 2**15, 2**16 - 1, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1]


def fuzz(examples):
    """Settings for a seeded run. `PUZZLE_FUZZ_SCALE=100` tries a hundred times as many cases."""
    scale = float(os.environ.get("PUZZLE_FUZZ_SCALE", "1"))

    # Shrinking a hang would wait out the cap again at every step.
    return settings(max_examples=max(1, int(examples * scale)), phases=[Phase.explicit, Phase.generate])


@st.composite
def mutations(draw, valid, *, hot=None, edits=4):
    """`valid` after a few edits. Half of them fall in its first `hot` bytes, if given: the header."""
    content = bytearray(valid)
    random = draw(st.randoms(use_true_random=True))  # Seeded by hypothesis, but uniform over a long file.

    for _ in range(random.randint(1, edits)):
        if not content:
            break

        at = random.randrange(min(hot, len(content)) if hot and random.random() < 0.5 else len(content))
        width = random.choice([1, 2, 4, 8])
        source = random.randrange(len(content))

        match random.choices(["flip", "noise", "edge", "copy", "insert", "delete", "cut"], [5, 4, 5, 2, 1, 1, 1])[0]:
            case "flip":
                content[at] ^= 1 << random.randrange(8)
            case "noise":
                content[at : at + width] = random.randbytes(width)
            case "edge":
                value = random.choice(EDGES) % 256**width
                at -= at % width
                content[at : at + width] = value.to_bytes(width, random.choice(["little", "big"]))
            case "copy":
                piece = content[source : source + 8 * width]
                content[at : at + len(piece)] = piece
            case "insert":
                content[at:at] = random.randbytes(width)
            case "delete":
                del content[at : at + width]
            case "cut":
                del content[at:]

    return bytes(content)


class Sandbox:
    """A process for readers to run in, so that a crash, a hang or a huge allocation fails one test only."""

    def __init__(self):
        self.process = self.pipe = None

    def run(self, reader, *args, seconds=SECONDS, megabytes=MEGABYTES):
        """Call `reader(*args)`. Return None if it returns, and "Class: message" if it raises one of puzzle's errors.

        Anything else fails the test: another exception, a warning, a crash, or passing either cap.
        """
        outcome, text = self.attempt(reader, *args, seconds=seconds, megabytes=megabytes)
        if outcome not in ("returned", "refused"):
            pytest.fail(f"{reader.__name__} {outcome}: {text}", pytrace=False)

        return text

    def attempt(self, reader, *args, seconds=SECONDS, megabytes=MEGABYTES):
        """One of "returned", "refused", "raised", "exhausted memory", "hung" and "crashed", with its details."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=serve, args=(theirs,))
            self.process.start()
            theirs.close()

        try:
            self.pipe.send((reader, args, megabytes))
            self.pipe.recv()  # Imports are done, and do not count against the time.
            if self.pipe.poll(seconds):
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            return "crashed", f"exit code {self.close()}"

        self.close()
        return "hung", f"no answer in {seconds} s"

    def close(self):
        process, self.process = self.process, None
        if process is None:
            return None

        self.pipe.close()
        process.join(1)
        process.kill()
        process.join()
        return process.exitcode


def serve(pipe):
    os.environ["PUZZLE_DEVICE"] = "cpu"  # A GPU's driver maps more address space than any cap.
    faulthandler.enable()
    warnings.simplefilter("error")

    while True:
        try:
            reader, args, megabytes = pipe.recv()
        except EOFError:
            return

        pipe.send(None)
        capMemory(megabytes)
        outcome = outcomeOf(reader, args)
        capMemory(None)
        pipe.send(outcome)


def outcomeOf(reader, args):
    try:
        reader(*args)
    except BaseException as error:
        cause = error
        while cause is not None:  # Wrapping a failed allocation in one of our errors does not excuse it.
            if isinstance(cause, MemoryError):
                return "exhausted memory", traceback.format_exc()
            cause = cause.__cause__ or cause.__context__

        if isinstance(error, PuzzleError):
            return "refused", f"{type(error).__name__}: {error}"
        return "raised", traceback.format_exc()

    return "returned", None


def capMemory(megabytes):
    """Let the address space grow by that much, or by any amount for None. Only Linux enforces it."""
    if sys.platform != "linux":
        return

    import resource

    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() if megabytes else 0
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20) if megabytes else hard, hard))
