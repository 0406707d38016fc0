import struct
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import puzzle
from puzzle import modules as m
from puzzle.core import images
from puzzle.cost import CrossEntropy
from puzzle.datasets import DatasetError
from puzzle.datasets.image_folder import ImageFolder
from puzzle.handlers import Calculator, HandlerError, Validator
from puzzle.optimizers import Adam
from tests.handlers.test_handlers import trainerOf
from tests.handlers.test_streams import Recorder
from tests.helpers import chain, onThreads
from tests.systems import NO_SUCH_FILE, canLink

Image = pytest.importorskip("PIL.Image")

RAW = {"mean": 0, "std": 1 / 255}
ROWS, COLUMNS = np.mgrid[:24, :32]
COLOUR = np.dstack([8 * COLUMNS, 10 * ROWS, 255 - 4 * (ROWS + COLUMNS)]).astype(np.uint8)
GREY = COLOUR[..., 2]
SLOPPY_EXIF = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)


def save(path, picture=COLOUR, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(path, **options)


def oriented(tag):
    exif = Image.Exif()
    exif[0x0112] = tag
    return {"exif": exif, "quality": 98}


def withHole(picture):
    shown = picture.copy()
    shown[:8] = 255
    return np.dstack([picture, np.where(ROWS < 8, 0, 255).astype(np.uint8)]), shown


def paletteWithHole():
    picture = Image.fromarray(np.where(ROWS < 8, 0, GREY).astype(np.uint8)).convert("P")
    picture.info["transparency"] = 0
    return picture, np.where(ROWS < 8, 255, GREY)


AS_SAVED = {
    "capitals.JPG": (COLOUR, COLOUR, {"quality": 98}),
    "progressive.jpeg": (COLOUR, COLOUR, {"quality": 98, "progressive": True}),
    "cmyk.jpg": (Image.fromarray(COLOUR).convert("CMYK"), COLOUR, {"quality": 98}),
    "cmyk.tif": (Image.fromarray(COLOUR).convert("CMYK"), COLOUR, {}),
    "turned left.jpg": (np.rot90(COLOUR), COLOUR, oriented(6)),
    "turned right.jpg": (np.rot90(COLOUR, -1), COLOUR, oriented(8)),
    "turned.tif": (np.rot90(COLOUR), COLOUR, {"exif": oriented(6)["exif"]}),
    "turned grey.tif": (np.rot90(GREY), GREY, {"exif": oriented(6)["exif"]}),
    "text for a number.jpg": (np.rot90(COLOUR), COLOUR, {"exif": SLOPPY_EXIF, "quality": 98}),
    "junk for exif.png": (COLOUR, COLOUR, {"exif": b"Exif\0\0not at all"}),
    "any map.pnm": (COLOUR, COLOUR, {}),
    "mirrored.png": (COLOUR[:, ::-1], COLOUR, oriented(2)),
    "grey.png": (GREY, GREY, {}),
    "grey.jpg": (GREY, GREY, {"quality": 98}),
    "two tones.png": (GREY > 128, 255 * (GREY > 128), {}),
    "sixteen bits.png": (257 * GREY.astype(np.uint16), GREY, {}),
    "sixteen bits.tif": ((257 * GREY.astype(np.uint16)).astype(">u2"), GREY, {}),
    "sixteen bits.pgm": (257 * GREY.astype(np.uint16), GREY, {}),
    "palette.png": (Image.fromarray(GREY).convert("P"), GREY, {}),
    "palette with a hole.png": (*paletteWithHole(), {}),
    "palette with a hole.gif": (*paletteWithHole(), {}),
    "rgba.png": (*withHole(COLOUR), {}),
    "grey and alpha.png": (*withHole(GREY), {}),
    "lossless.webp": (COLOUR, COLOUR, {"lossless": True}),
    "a png in truth.jpg": (COLOUR, COLOUR, {"format": "PNG"}),
    "café № 1.bmp": (COLOUR, COLOUR, {}),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_picture_is_read_as_a_viewer_shows_it(name, tmp_path):
    stored, shown, options = AS_SAVED[name]
    save(tmp_path / "a" / name, stored, **options)
    read = ImageFolder(tmp_path, (24, 32), **RAW)[0].transpose(1, 2, 0)

    lossy = "quality" in options and not name.endswith("png")
    np.testing.assert_allclose(read, np.broadcast_to(np.atleast_3d(shown), read.shape), atol=9 if lossy else 1e-3)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("tag", range(1, 9))
def test_every_orientation_is_undone_as_pillow_would(tag, suffix, tmp_path):
    from PIL import ImageOps

    for name in ("a/1.png", f"b/1.{suffix}"):
        save(tmp_path / name, GREY, exif=oriented(tag)["exif"])
    with Image.open(tmp_path / "a/1.png") as stored:
        np.testing.assert_array_equal(images.readImage("", tmp_path / name), ImageOps.exif_transpose(stored))


def test_folders_that_would_give_the_wrong_labels_are_refused(tmp_path):
    for name in ("train/blue", "train/red", "val/red"):
        save(tmp_path / name / "1.png")
    trainer, train = trainerOf(chain(m.Flatten(), m.Linear(12, 2))), ImageFolder(tmp_path / "train", 2)

    with pytest.raises(DatasetError, match="train and val, which look like splits"):
        ImageFolder(tmp_path)
    with pytest.raises(HandlerError, match=r"differ in 'blue'.*classes=train\.classes"):
        trainer.fit(train, validation=ImageFolder(tmp_path / "val", 2))
    assert trainer.fit(train, validation=ImageFolder(tmp_path / "val", 2, classes=train.classes)).epochs == 1


def test_a_folder_as_people_have_it(tmp_path):
    summer = unicodedata.normalize("NFD", "été 2024")
    for name in ("zebra/1.png", f"{summer}/b.JPG", f"{summer}/more/a.png", "f/x.jpg", ".ipynb_checkpoints/x.png"):
        save(tmp_path / name, np.zeros((len(name), 40, 3), np.uint8))
    for name in (".DS_Store", "notes.txt", "zebra/._1.png", "zebra/Thumbs.db", "__MACOSX/zebra/x.png", "f/x.HEIC"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5\x16\7")
    if canLink():
        (tmp_path / "zebra/loop").symlink_to(tmp_path)
    folder = ImageFolder(tmp_path, 8)

    assert (folder.classes, list(folder.labels)) == (["f", "zebra", "été 2024"], [0, 1, 2, 2])
    assert folder[:].shape == folder.shape == (4, 3, 8, 8)
    np.testing.assert_allclose(folder[-1][:, 0, 0], [-0.485 / 0.229, -0.456 / 0.224, -0.406 / 0.225], rtol=1e-5)
    np.testing.assert_array_equal(folder.read(tmp_path / "zebra/1.png"), folder[[1]])
    assert list(ImageFolder(tmp_path, classes=["new", summer, "zebra", "f"]).labels) == [1, 1, 2, 3]


def test_the_middle_is_cropped_without_stretching(tmp_path):
    save(tmp_path / "a/1.png")
    half = np.asarray(Image.fromarray(COLOUR).resize((16, 12), Image.BICUBIC)).transpose(2, 0, 1)

    np.testing.assert_allclose(ImageFolder(tmp_path, 24, **RAW)[0], COLOUR[:, 4:28].transpose(2, 0, 1), atol=1e-3)
    np.testing.assert_allclose(ImageFolder(tmp_path, 8, resize=12, **RAW)[0], half[:, 2:10, 4:12], atol=1.01)
    luma = COLOUR @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(ImageFolder(tmp_path, (24, 32), grey=True, **RAW)[0], luma[None], atol=0.6)


sides = st.integers(1, 70)


@settings(max_examples=25)
@given(st.tuples(sides, sides), st.tuples(sides, sides), st.floats(0.01, 1), st.sampled_from([None, 70, 200]))
def test_no_crop_leaves_the_picture(tmp_path_factory, stored, size, smallestCrop, resize):
    save((root := tmp_path_factory.mktemp("any")) / "a/1.jpg", np.full(stored, 200, np.uint8))
    folder = ImageFolder(root, size, resize=resize, randomCrop=True, smallestCrop=smallestCrop, flip=True, **RAW)

    np.testing.assert_allclose(Recorder(1).batchesOf(folder)[0], np.full((1, 3, *size), 200), atol=1.01)


def test_augmentation_follows_the_seed_alone_and_only_in_train_mode(tmp_path):
    for number in range(12):
        save(tmp_path / f"a/{number}.png")

    def epochs(batchsize, seed=None, train=True):
        folder = ImageFolder(tmp_path, 12, resize=24, randomCrop=True, flip=True, seed=seed, **RAW)
        recorder = Recorder(batchsize)
        recorder.module.train = train
        return np.array([np.concatenate(recorder.batchesOf(folder, random=False)) for _ in range(2)])

    puzzle.seed(1)
    first = epochs(5)
    puzzle.seed(1)
    with onThreads(3):
        np.testing.assert_array_equal(epochs(2), first)
    np.testing.assert_array_equal(epochs(3, seed=7), epochs(4, seed=7))

    assert len(np.unique(first.reshape(24, -1), axis=0)) == 24
    assert set(np.sign(first[:, :, 0, 0, -1] - first[:, :, 0, 0, 0]).flat) == {-1, 1}
    assert len(np.unique(epochs(5, train=False).reshape(24, -1), axis=0)) == 1


def test_a_folder_trains_validates_and_predicts(tmp_path, rng):
    for label, count in enumerate([20, 10, 1]):
        for number in range(count):
            save(tmp_path / f"{label}/{number}.png", (rng.uniform(100, 255, (9, 7, 3)) * np.eye(3)[label]).astype("u1"))
    train, held = ImageFolder(tmp_path, 6, flip=True).split(0.2)
    net = chain(m.GlobalAvgPool(), m.Linear(3, 3))
    history = trainerOf(net, optimizer=Adam(0.1), batchsize=8).fit(train, epochs=8, validation=held)

    assert (list(np.bincount(train.labels)), list(np.bincount(held.labels))) == ([16, 8, 1], [4, 2])
    assert set(train.files).isdisjoint(held.files)
    assert (history["valAccuracy"][-1], Validator(net, CrossEntropy()).validateFromHost(held, None, 4)) == (1, 0)
    assert list(Calculator(net).calcFromHost(held).argmax(axis=1)) == list(held.labels)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.8])
@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, on a damaged TIFF.
def test_a_damaged_picture_is_an_error_that_names_it(suffix, kept, tmp_path, rng):
    save(tmp_path / "a/good.png")
    save(bad := tmp_path / f"a/bad é.{suffix}", rng.integers(255, size=(60, 60, 3), dtype=np.uint8))
    bad.write_bytes(bad.read_bytes()[: int(kept * bad.stat().st_size)])
    folder = ImageFolder(tmp_path, 8)

    for read in (folder.check, lambda: Calculator(m.Flatten()).calc(folder)):
        with pytest.raises(DatasetError, match=f"cannot read the image .*bad é.{suffix}: "):
            read()


def test_pictures_past_the_limit_or_without_a_range_are_refused(tmp_path, monkeypatch):
    save(tmp_path / "a/depth.tif", GREY.astype(np.float32))
    with pytest.raises(DatasetError, match=r"depth\.tif: its pixels are floating-point"):
        ImageFolder(tmp_path)[0]

    monkeypatch.setattr(images, "MOST_PIXELS", 100)
    with pytest.raises(DatasetError, match="it has 32x24 pixels, and the limit is 100"):
        ImageFolder(tmp_path)[0]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ([], {}, f"cannot read the folder .*root: {NO_SUCH_FILE}"),
        (["notes.txt"], {}, "has no pictures; expected a subfolder"),
        (["a/1.png", "2.png"], {}, "2.png has no class"),
        (["a/1.png", "b/notes.txt"], {}, "b has no pictures"),
        (["a/1.png", "a/IMG_2.HEIC"], {}, "IMG_2.HEIC is in a format"),
        (["a/1.png", "a/more/1.HEIC"], {}, "1.HEIC is in a format"),
        (["a/1.png", "b/1.png"], {"classes": ["a"]}, "b is not among the classes"),
        (["a/1.png"], {"classes": ["a", "a"]}, "different names"),
        (["a/1.png"], {"size": 0}, "size must be"),
        (["a/1.png"], {"size": 10**6}, "up to 16384"),
        (["a/1.png"], {"resize": 100}, "resize must be an integer of at least 224"),
        (["a/1.png"], {"smallestCrop": 0}, "smallestCrop must be above 0"),
        (["a/1.png"], {"mean": (1, 2)}, "one number or three"),
        (["a/1.png"], {"std": 0}, "std must be above 0"),
    ],
)
def test_a_doubtful_folder_or_option_is_named(files, options, message, tmp_path):
    for name in files:
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).touch()

    with pytest.raises(DatasetError, match=message):
        ImageFolder(tmp_path / "root", **options)


@pytest.fixture
def pets(tmp_path):
    for name in ("cat", "dog"):
        save(tmp_path / name / "1.png")
    return ImageFolder(tmp_path, 8, mean=0.5)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("flip", True, "flip is fixed"),
        ("mean", (0, 0, 0), "mean is fixed"),
        ("size", 16, "size is fixed"),
        ("seed", 1, "seed is fixed"),
        ("classes", ["dog", "cat"], "would not fit the labels"),
        ("classes", ["cat"], "would not fit the labels"),
        ("gray", True, "did you mean 'grey'"),
        ("random_crop", True, "did you mean 'randomCrop'"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(pets, name, value, message):
    before = dict(vars(pets))
    with pytest.raises(DatasetError, match=message):
        setattr(pets, name, value)

    assert vars(pets) == before


def test_what_takes_effect_or_is_the_programs_own_may_be_assigned(pets):
    pets.note, pets.size, pets.classes = "mine", 8, ["Katze", "Hund"]
    pets.labels, pets.classes = 1 - pets.labels, ["Hund", "Katze"]

    assert [pets.classes[label] for label in pets.labels] == ["Katze", "Hund"]


def test_mean_and_std_have_a_number_for_each_map(pets):
    assert (pets.mean, pets.std) == ((0.5, 0.5, 0.5), (0.229, 0.224, 0.225))
    assert ImageFolder(pets.root, grey=True, mean=(0, 0.25, 0.5)).mean == (0.25,)


def test_a_dict_of_labels_gives_the_order_of_the_classes(pets):
    assert ImageFolder(pets.root, classes={"cat": 1, "dog": 0}).classes == ["dog", "cat"]
