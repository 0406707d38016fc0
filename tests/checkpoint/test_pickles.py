import gzip
import pickle

import numpy as np
import pytest

from tests.checkpoint.pickles import write_objects
from tests.checkpoint.pickles.write import FILE, goOn
from tests.helpers import assertClose

OBJECTS = pickle.loads(gzip.decompress(write_objects.FILE.read_bytes()))


@pytest.mark.cpuOnly
def test_handlers_that_the_first_release_pickled_go_on_as_they_would_have():
    state, expected = pickle.loads(FILE.read_bytes())

    assertClose(goOn(*pickle.loads(state)), expected, 1e-4)


@pytest.mark.cpuOnly
@pytest.mark.parametrize("name", OBJECTS)
def test_objects_that_the_first_release_pickled_give_what_they_gave(name):
    use, pickled, expected = OBJECTS[name]

    sizes = [np.abs(values).max(initial=0) for values in expected]
    for result, values, size in zip(getattr(write_objects, use)(*pickle.loads(pickled)), expected, sizes, strict=True):
        if size < 1e-5 * max(sizes):  # A gradient that cancels to nothing, as before a norm, holds only rounding.
            assert np.abs(result).max(initial=0) < 1e-5 * max(sizes)
        else:
            assertClose(np.asarray(result, np.float64), values, 1e-4)
