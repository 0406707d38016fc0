"""Frames, masked arrays and sparse matrices mean what they mean at home, or are refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from puzzle.datasets import DatasetError, Merger, PathLoader, Serial, permutateData, replicateData, splitData
from puzzle.statistics import confusion
from puzzle.visual import drawImage, whiten

pd = pytest.importorskip("pandas")
sparse = pytest.importorskip("scipy.sparse")

ROWS = np.arange(8.0).reshape(4, 2)
LABELS = [0, 1, 1, 0]


def firstChunk(provider, count):
    provider.prepareData(chunksize=count, **{"permutate": False} if isinstance(provider, Merger) else {})
    return provider.getData()


@pytest.mark.parametrize("index", [[3, 0, 2, 1], [1.5, 0.5, 3.0, 2.0], list("dacb")])
@pytest.mark.parametrize("dtype", ["int64", "Int64", "category", object])
def test_rows_go_by_position_whatever_the_index(index, dtype, caplog):
    frame, labels = pd.DataFrame(ROWS, index), pd.Series(LABELS, index, dtype)
    train, held, _, heldLabels = splitData(frame, labels, validation=0.5, permutation=False)

    assert_array_equal([*held, *train], ROWS)
    assert list(heldLabels) == [0, 1]
    assert list(firstChunk(Serial(frame, labels), 6)[1]) == [*LABELS, 0, 1]
    assert not caplog.text


@pytest.mark.parametrize("use", [Serial, replicateData, lambda *pair: splitData(*pair, validation=0.5), confusion])
def test_indexes_in_different_orders_are_told_of(use, caplog):
    labels = pd.Series(LABELS)
    use(labels, labels.set_axis([10, 11, 12, 13]))
    assert not caplog.text

    use(labels, labels[::-1])
    assert "the same index in different orders" in caplog.text


def test_merged_frames_are_joined_by_their_names(caplog):
    frame = pd.DataFrame([[1, 10]], columns=["a", "b"])
    assert_array_equal(firstChunk(Merger([frame, frame[["b", "a"]]]), 2), [[1, 10], [1, 10]])
    assert not caplog.text

    Merger([frame, frame.rename(columns={"a": "c"})])
    assert "joined by position" in caplog.text


def test_scores_in_a_frame_are_read_by_their_names():
    scores = pd.DataFrame({"dog": [0.1, 0.9], "cat": [0.9, 0.1]})

    assert confusion([0, 1], scores, ["cat", "dog"]).accuracy == 1
    assert confusion([0, 1], scores.set_axis([1, 0], axis=1)).accuracy == 1


@pytest.mark.parametrize("hard", [False, True])
def test_a_mask_goes_with_its_values(hard):
    def masked():
        return np.ma.array(ROWS.copy(), mask=ROWS == 2, hard_mask=hard)

    shuffled = [permutateData(masked(), constantMemory=constant)[0] for constant in (False, True) * 3]
    for part in *shuffled, *splitData(masked(), validation=0.5), replicateData(masked(), [0, 1, 0, 0])[0]:
        assert_array_equal(part.mask, part.data == 2)


def hideTwos(batch, threadidx):
    return np.ma.masked_equal(batch, 2)


def test_a_mask_that_would_be_dropped_is_refused(tmp_path):
    masked = np.ma.masked_equal(ROWS, 2)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1.png").touch()
    with Serial(ROWS, numofthreads=1) as provider:
        provider.addTransformer(hideTwos)
        for use in (
            lambda: Serial(masked),
            lambda: Merger([masked]),
            lambda: splitData(ROWS, np.ma.masked_equal(LABELS, 1)),
            lambda: PathLoader(lambda file: masked).load(tmp_path / "a", log=False),
            lambda: firstChunk(provider, 4),
        ):
            with pytest.raises(DatasetError, match=r"\.filled\(value\)"):
                use()

    assert_array_equal(firstChunk(Serial(np.ma.array(ROWS)), 4), ROWS)


def test_what_is_masked_is_drawn_black_and_not_whitened():
    pytest.importorskip("PIL")
    masked = np.ma.masked_equal([[1, 2], [3, 999]], 999)

    assert_array_equal(drawImage(masked), [[0, 128], [255, 0]])
    with pytest.raises(ValueError, match="masked"):
        whiten(masked)


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array, sparse.dok_matrix])
@pytest.mark.parametrize(
    "use", [splitData, permutateData, Serial, lambda x: Merger([x]), lambda x: replicateData(x, LABELS)]
)
def test_a_sparse_matrix_is_refused_with_its_conversion(kind, use):
    with pytest.raises(DatasetError, match=r"\.toarray\(\)"):
        use(kind(ROWS))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_is_rows_of_samples():
    assert_array_equal(splitData(np.matrix(ROWS), validation=0.5, permutation=False)[0], ROWS[2:])
    assert sorted(permutateData(np.matrix(ROWS), constantMemory=True)[0].tolist()) == ROWS.tolist()
