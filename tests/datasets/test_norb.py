import gzip
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from puzzle.datasets import DatasetError, SmallNorbLoader
from tests.datasets.norb_files import INFO, LABELS, PAIRS, matrixBytes, writeNorb

SHRUNK = np.array([[Image.fromarray(x).resize((28, 28), Image.BICUBIC) for x in pair] for pair in PAIRS], np.float32)


def loaded(folder, loader=None, **options):
    datasets = (loader or SmallNorbLoader()).load(folder, log=False, **options)
    with datasets[0].file:
        return *(dataset[:] for dataset in datasets), datasets[0].attrs.get("trainSize")


def test_the_cache_follows_the_arguments_and_the_labels_follow_the_pictures(tmp_path):
    pictures = writeNorb(tmp_path)["dat"]
    pictures.rename(f"{pictures}.gz").write_bytes(gzip.compress(matrixBytes(PAIRS[:3])))
    for onlyTest, rows, trainSize in (False, slice(5), 3), (True, slice(3, 5), 0):
        data, labels, info, found = loaded(tmp_path, loader := SmallNorbLoader(), onlyTest=onlyTest)

        assert_array_equal(data, SHRUNK[rows], strict=True)
        assert_array_equal(labels, LABELS[rows].astype(np.uint32), strict=True)
        assert_array_equal(info, INFO[rows].astype(np.uint32), strict=True)
        assert found == trainSize
    assert (tmp_path / "smallnorb.hdf").exists()
    loader.clear()
    assert not (tmp_path / "smallnorb.hdf").exists()


@pytest.mark.parametrize("sampleInfo", [(np.uint8, (2,)), lambda: (np.uint8, (2,)), None])
def test_samples_of_ones_own_are_sorted_into_their_own_cells_alone(sampleInfo, tmp_path):
    writeNorb(tmp_path)
    data, labels, info, _ = loaded(tmp_path, SmallNorbLoader(lambda x: x[5, :2], sampleInfo), sort=True)

    assert (data.shape, data.dtype) == ((5, 10, 6, 9, 18, 2, 2), np.uint8 if sampleInfo else np.float32)
    assert_array_equal(data[4, 9, 5, 8, 17], PAIRS[1, :, 5, :2])
    assert (labels[2, 6, 1, 3, 1], info[2, 6, 1, 3, 1].tolist()) == (2, [6, 3, 2, 1])
    assert (data.sum(), labels.sum(), info.sum()) == (PAIRS[:, :, 5, :2].sum(), LABELS.sum(), INFO.sum())


def test_the_pictures_shrink_to_the_shape_that_is_asked_for(tmp_path):
    writeNorb(tmp_path)

    assert loaded(tmp_path, SmallNorbLoader(sampleInfo=(np.uint8, (4, 6))))[0].shape == (5, 2, 4, 6)
    with pytest.raises(DatasetError, match=r"shape \(4, 6\), but a sample has \(96,\)"):
        loaded(tmp_path, SmallNorbLoader(lambda x: x[0], (np.uint8, (4, 6))))
    with pytest.raises(DatasetError, match=r"a type and a shape, got \(4, 6\)"):
        loaded(tmp_path, SmallNorbLoader(sampleInfo=(4, 6)))


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("dat", None, r"has no smallnorb-.*-training-dat\.mat"),
        ("dat", matrixBytes(INFO), "magic number is 0x1e3d4c54"),
        ("dat", matrixBytes(PAIRS[:3])[:-1], "truncated"),
        ("dat", struct.pack("<6i", 0x1E3D4C55, 4, 2**31 - 1, 2, 96, 96), "up to 8 GiB"),
        ("cat", b"TL=", "within its header"),
        ("cat", matrixBytes(LABELS), "has 3 samples, but .* has 5"),
        ("cat", matrixBytes(-LABELS[:3]), "negative number -4"),
        ("cat", matrixBytes(LABELS[:3] + 1), "cat.mat is damaged: sample 1 belongs at"),
        ("info", matrixBytes(INFO[:3]) + b"\0", "damaged"),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("sort", [False, True])
def test_a_bad_file_is_named_and_leaves_no_cache(kind, content, message, sort, tmp_path):
    file = writeNorb(tmp_path)[kind]
    file.unlink() if content is None else file.write_bytes(content)

    with pytest.raises(DatasetError, match=message):
        loaded(tmp_path, sort=sort)
    assert {path.suffix for path in tmp_path.iterdir()} == {".mat"}
