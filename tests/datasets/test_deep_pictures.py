"""Pictures of more than 8 bits, or of several frames. Pillow cannot write most of them, so they are packed here."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

from puzzle.compat import visual
from puzzle.datasets import DatasetError, ImageFolder, PathLoader
from puzzle.visual import loadImage

Image = pytest.importorskip("PIL.Image")

DIM = np.array([[0, 40, 80, 120], [300, 1000, 4000, 4095]])
COLOUR = np.dstack([DIM, DIM[::-1], 16 * DIM])
ALPHA = np.array([[0, 65535, 65535, 65535], [65535, 65535, 65535, 13107]])[..., None]


def png(values, kind, extra=()):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = [b"IHDR" + struct.pack(">IIB4B", 4, 2, 16, kind, 0, 0, 0), *extra, b"IDAT" + zlib.compress(rows), b"IEND"]
    chunks = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def tiff(values, order="<", bits=16, deflate=False, tags=()):
    height, width, bands = np.atleast_3d(values).shape
    if bits == 12:
        content = bytes.fromhex("".join(f"{value:03x}" for value in values.flat))
    else:
        content = values.astype(f"{order}u{bits // 8}").tobytes()
    content = zlib.compress(content) if deflate else content
    fields = {256: width, 257: height, 258: bits, 259: 8 if deflate else 1, 262: 1 if bands == 1 else 2, 273: 8}
    fields |= {277: bands, 278: height, 279: len(content), **dict(tags)}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in sorted(fields.items()))
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    return start + content + struct.pack(f"{order}H", len(fields)) + entries + bytes(4)


def overWhite(values):
    return np.atleast_3d(values) / 65535 * ALPHA / 65535 + 1 - ALPHA / 65535


AS_SAVED = {
    "little.tif": (tiff(DIM), DIM / 65535),
    "big.tif": (tiff(DIM, ">"), DIM / 65535),
    "deflated.tif": (tiff(DIM, ">", deflate=True), DIM / 65535),
    "twelve.tif": (tiff(DIM, bits=12), DIM / 4095),
    "thirty-two.tif": (tiff(DIM, bits=32), DIM / 65535),
    "negative.tif": (tiff(DIM, tags={262: 0}), 1 - DIM / 65535),
    "turned.tif": (tiff(np.rot90(DIM), tags={274: 6}), DIM / 65535),
    "little colour.tif": (tiff(COLOUR), COLOUR / 65535),
    "big colour.tif": (tiff(COLOUR, ">"), COLOUR / 65535),
    "deflated colour.tif": (tiff(COLOUR, ">", deflate=True), COLOUR / 65535),
    "turned colour.tif": (tiff(np.rot90(COLOUR), tags={274: 6}), COLOUR / 65535),
    "cmyk.tif": (tiff(np.dstack([COLOUR, 0 * DIM]), tags={262: 5}), 1 - COLOUR / 65535),
    "grey.png": (png(DIM, 0), DIM / 65535),
    "keyed.png": (png(DIM, 0, [b"tRNS\0\x28"]), np.where(DIM == 40, 1, DIM / 65535)),
    "colour.png": (png(COLOUR, 2), COLOUR / 65535),
    "turned.png": (png(COLOUR[::-1, ::-1], 2, [b"eXIf" + tiff(DIM, tags={274: 3})]), COLOUR / 65535),
    "grey and alpha.png": (png(np.dstack([DIM, ALPHA]), 4), overWhite(DIM)),
    "colour and alpha.png": (png(np.dstack([COLOUR, ALPHA]), 6), overWhite(COLOUR)),
    "twelve.pgm": (b"P5 4 2 4095\n" + DIM.astype(">u2").tobytes(), DIM / 4095),
    "colour.ppm": (b"P6 4 2 65535\n" + COLOUR.astype(">u2").tobytes(), COLOUR / 65535),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "root/a").mkdir(parents=True)
    return tmp_path / "root/a"


@pytest.mark.parametrize("name", AS_SAVED)
def test_every_reader_keeps_the_levels(name, folder, caplog):
    content, shares = AS_SAVED[name]
    (folder / name).write_bytes(content)
    expected = np.broadcast_to(np.atleast_3d(shares).transpose(2, 0, 1), (3, 2, 4))

    assert_allclose(ImageFolder(folder.parent, (2, 4), mean=0, std=1)[0], expected, atol=1e-5)
    for read in loadImage(content), PathLoader(exts=name[-3:]).load(folder, log=False)[:]:
        assert_allclose(np.broadcast_to(read[0], (3, 2, 4)), 2 * expected - 1, atol=2e-5)
    assert_allclose(visual.loadImageFromBytes(content)[0, 0], 2 * expected[0] / expected.max() - 1, atol=2e-5)
    assert not caplog.text


def test_levels_outlast_resizing_and_turning_grey(folder):
    (folder / "1.png").write_bytes(png(np.full((2, 4, 3), (10, 20, 30)), 2))

    assert_allclose(ImageFolder(folder.parent, 5, grey=True, mean=0, std=1 / 65535)[0], np.full((1, 5, 5), 18.15), 1e-4)


def test_an_image_in_memory_is_not_clipped():
    assert_allclose(visual.imageToArray(Image.fromarray(DIM.astype("u2")))[0, 0], 2 * DIM / 4095 - 1, atol=1e-6)


def test_levels_that_cannot_be_kept_are_told_of(folder, caplog):
    assert visual.loadImageFromBytes(tiff(DIM), normalize=False).dtype == np.uint8
    assert "loses most of its levels as uint8" in caplog.text

    loadImage(tiff(np.dstack([DIM, DIM, DIM, DIM * 0 + 65535]), tags={338: 1}))
    assert "is read at 8 of its 16 bits" in caplog.text

    with pytest.raises(DatasetError, match="separate planes"):
        loadImage(tiff(COLOUR, tags={284: 2}))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_frames_that_are_left_out_are_told_of_once(suffix, folder, caplog):
    first, second = (Image.new("L", (4, 4), level) for level in (51, 255))
    first.save(folder / f"1.{suffix}", save_all=True, append_images=[second], lossless=True)
    pictures = ImageFolder(folder.parent, 4, mean=0, std=1)

    assert_allclose([pictures[0], pictures[0]], 0.2, 1e-6)
    assert caplog.text.count("only the first frame") == 1


def test_a_preview_is_no_frame(folder, caplog):
    Image.new("L", (4, 4)).save(folder / "1.tif", save_all=True, append_images=[Image.new("L", (2, 2))])
    ImageFolder(folder.parent, 4).check()

    assert not caplog.text
