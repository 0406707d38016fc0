import pytest

import puzzle
from tests.onnx.importing.files import model, written


@pytest.fixture
def load(tmp_path):
    """A net from a graph's text and its arrays."""
    return lambda *args, **arrays: puzzle.onnx.load(written(model(*args, **arrays), tmp_path))
