import pickle

import pytest

from tests.checkpoint.pickles.write import FILE, goOn
from tests.helpers import assertClose


@pytest.mark.cpuOnly
def test_handlers_that_the_first_release_pickled_go_on_as_they_would_have():
    state, expected = pickle.loads(FILE.read_bytes())

    assertClose(goOn(*pickle.loads(state)), expected, 1e-4)
