"""The onnx package's own cases for each operator, which it computes when they are asked for."""

import warnings

import numpy as np
import onnx
import pytest

import puzzle
from puzzle.errors import PuzzleError
from puzzle.onnx.importing.operators import STANDARD
from tests.onnx.importing.files import written

pytestmark = pytest.mark.slow

TYPES = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "DOUBLE", "INT32", "INT64", "BOOL")}


def isClaimed(graph):
    return all(
        not node.domain
        and node.op_type in {*STANDARD, "Constant", "If"}
        and all(isClaimed(x.g) for x in node.attribute)
        for node in graph.node
    )


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        everything = collect_testcases()
    return [
        case
        for case in everything
        if isClaimed(case.model.graph)
        and all(x.type.tensor_type.elem_type in TYPES for x in (*case.model.graph.input, *case.model.graph.output))
    ]


def verdict(case, given, folder):
    """Inputs after the first `given` are stored in the file, and so take the paths of weights and constants."""
    arrays = [
        [onnx.numpy_helper.to_array(x) if hasattr(x, "dims") else np.asarray(x) for x in part]
        for part in case.data_sets[0]
    ]
    (inputs, expected), made = arrays, onnx.load_from_string(case.model.SerializeToString())
    for value, array in list(zip(made.graph.input, inputs, strict=True))[given:]:
        made.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    try:
        results = puzzle.onnx.load(written(made, folder))(inputs[:given])
    except PuzzleError:
        return "refused"
    results = [y.get() for y in (results if isinstance(results, list) else [results])]
    isRight = all(
        (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
        and np.allclose(y, wanted, case.rtol, max(case.atol, 1e-6), True)
        for y, wanted in zip(results, expected, strict=True)
    )
    return "right" if isRight else "wrong"


@pytest.mark.parametrize("given", [99, 1, 0], ids=["inputs", "weights", "constants"])
def test_nearly_all_pass_and_the_rest_are_refused(cases, given, tmp_path):
    # A stored training_mode gives way to the net's own mode.
    chosen = [case for case in cases if given > 2 or "training_dropout" not in case.name]
    verdicts = {case.name: verdict(case, given, tmp_path) for case in chosen}
    right = list(verdicts.values()).count("right")
    print(f"{right} of {len(verdicts)} pass")

    assert [name for name, found in verdicts.items() if found == "wrong"] == []
    assert right >= 0.91 * len(verdicts) > 500
