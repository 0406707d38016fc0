import os
import sys
import time

import pytest
from hypothesis import given

from puzzle.errors import DatasetError
from tests.fuzz.harness import fuzz, mutations


def refuse(text):
    raise DatasetError(text)


def hoard():
    try:
        bytearray(1 << 30)
    except MemoryError as error:
        raise DatasetError("too large") from error


def test_results_and_our_errors_pass(sandbox):
    assert sandbox.run(int, "1") is None
    assert sandbox.run(refuse, "damaged") == "DatasetError: damaged"


def test_a_foreign_error_fails_the_test(sandbox):
    with pytest.raises(pytest.fail.Exception, match="invalid literal"):
        sandbox.run(int, "one")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_huge_allocation_is_noticed_even_if_wrapped(sandbox):
    assert sandbox.attempt(hoard)[0] == "exhausted memory"


def test_a_crash_and_a_hang_are_noticed(sandbox):
    assert sandbox.attempt(os._exit, 3) == ("crashed", "exit code 3")
    assert sandbox.attempt(time.sleep, 60, seconds=0.01)[0] == "hung"


def test_mutations_differ():
    seen = set()
    fuzz(30)(given(mutations(bytes(range(256)), hot=8))(lambda content: seen.add(content)))()

    assert len(seen) > 20
