"""Each example, run small, learns what it is about."""

import json
import re
import runpy
import sys

import numpy as np
import pytest

import puzzle
from tests.helpers import ROOT

pytestmark = pytest.mark.cpuOnly

SENTENCE = "Zoë's naïve jackdaws love my big sphinx of quartz.\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example in an empty folder, and returns its variables."""

    def runExample(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name))

    monkeypatch.chdir(tmp_path)
    return runExample


def writeSmallResNet(folder, rng, maps=16):
    """As timm publishes one, but with one narrow block in each stage, and random weights."""
    tensors = {}

    def add(conv, norm, inmaps, size):
        tensors[f"{conv}.weight"] = rng.normal(0, 0.05, (maps, inmaps, size, size))
        for key, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            tensors[f"{norm}.{key}"] = np.full(maps, value)

    add("conv1", "bn1", 3, 7)
    for stage in range(1, 5):
        for number in (1, 2):
            add(f"layer{stage}.0.conv{number}", f"layer{stage}.0.bn{number}", maps, 3)
        add(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", maps, 1)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet10"}))
    weights = {key: values.astype(np.float32) for key, values in tensors.items()}
    pytest.importorskip("safetensors.numpy").save_file(weights, folder / "model.safetensors")


def test_fine_tuning_ships_a_model_that_names_new_photos(run, tmp_path, rng, capsys):
    Image, onnxruntime = pytest.importorskip("PIL.Image"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    writeSmallResNet(tmp_path / "model", rng)
    images, labels = puzzle.datasets.loadDigits()
    new = {}
    for digit, name in [(0, "zéro"), (1, "number one"), (4, "four")]:
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for index, image in enumerate(images[labels == digit]):
            if isNew := index % 10 == 0:
                new[path := tmp_path / f"{name} {index}.png"] = name
            Image.fromarray(np.uint8(255 * image[0])).save(path if isNew else folder / f"{index}.png")

    script = run("fine_tune.py", "photos", "--model", "model", "--size", 32, "--epochs", 5)

    runtime = onnxruntime.InferenceSession("classifier.onnx", providers=["CPUExecutionProvider"])
    classes = json.loads(runtime.get_modelmeta().custom_metadata_map["classes"])
    (scores,) = runtime.run(None, {"input": (photos := script["held"].read(*new))})
    assert np.mean(np.take(classes, scores.argmax(axis=1)) == list(new.values())) > 0.85
    np.testing.assert_allclose(scores, script["net"](photos).get(), atol=1e-4)
    assert float(re.findall(r"Accuracy ([\d.]+)%", capsys.readouterr().out)[-1]) > 85


@pytest.mark.parametrize(("encoding", "options"), [("utf-8-sig", []), ("utf-16", ["--encoding", "utf-16"])])
def test_the_lstm_learns_a_sentence_by_heart(encoding, options, run, tmp_path, capsys):
    (tmp_path / "text.txt").write_text(SENTENCE * 200, encoding, newline="\r\n")

    script = run("char_lstm.py", "text.txt", "--epochs", 10, "--hidden", 32, "--write", 200, *options)

    assert set(script["alphabet"]) == set(SENTENCE)
    assert capsys.readouterr().out.count(SENTENCE) >= 4  # The prompt has only one.


@pytest.mark.parametrize(
    ("content", "cause"), [(SENTENCE.encode("cp1252") * 20, "with --encoding"), (b"Brief", "has 5 characters")]
)
def test_the_lstm_explains_a_text_that_it_cannot_use(content, cause, run, tmp_path, capsys):
    (tmp_path / "text.txt").write_bytes(content)

    with pytest.raises(SystemExit):
        run("char_lstm.py", "text.txt")
    assert cause in capsys.readouterr().err


def test_the_tagger_restores_capitals_and_commas_of_unseen_sentences(run, tmp_path, rng, capsys):
    names, things = ["Ada", "Zoë", "Omar"], ["jam", "tea", "figs", "oats", "rice"]
    lists = (", ".join(rng.choice(things, rng.integers(1, 6))) for _ in range(400))
    sentences = [f"Then {rng.choice(names)} bought {items} and {rng.choice(things)}." for items in lists]
    (tmp_path / "text.txt").write_text(" ".join(sentences), "utf-8")

    run("tagger.py", "text.txt", "--epochs", 8, "--hidden", 16)

    assert set(capsys.readouterr().out.splitlines()[-5:]) <= set(sentences)


def test_the_transformer_sorts(run, rng):
    net, digits = run("transformer.py", "--epochs", 2)["net"], rng.integers(10, size=(200, 8))

    answers = net([digits, np.tile(np.arange(8), (200, 1))]).get().argmax(axis=1)
    assert np.mean(answers == np.sort(digits)) > 0.9


def test_the_autoencoder_beats_as_many_principal_components(run, tmp_path):
    pytest.importorskip("PIL")
    script = run("autoencoder.py", "--code", 4, "--epochs", 12, "--picture", "copies.png")

    train, held = (script[name].reshape(-1, 64) for name in ("train", "held"))
    axes, centred = np.linalg.svd(train - train.mean(axis=0), full_matrices=False)[2][:4], held - train.mean(axis=0)
    assert np.mean((script["copies"] - script["held"]) ** 2) < np.mean((centred @ axes.T @ axes - centred) ** 2)
    assert (tmp_path / "copies.png").is_file()


def test_the_siamese_net_tells_digits_apart(run):
    script = run("siamese.py", "--pairs", 3000, "--epochs", 2)

    assert script["trainer"].history["valAccuracy"][-1] > 0.8
    assert script["accuracy"] > 0.7


def test_the_unet_labels_the_pixels_of_unseen_digits(run):
    script = run("unet.py", "--epochs", 3, "--maps", 8)

    assert script["trainer"].history["valIou"][-1] > 0.3  # Answering "background" everywhere gives under 0.1.
    assert script["net"].predict(np.zeros((1, 1, 21, 50))).shape == (1, 11, 21, 50)


def test_ctc_reads_whole_numbers_of_unseen_digits(run):
    script = run("ctc.py", "--epochs", 4)

    assert script["trainer"].history["valExact"][-1] > 0.6
    assert script["decode"](np.eye(11)[[7, 7, 10, 7, 0, 10], None]) == [[7, 7, 0]]


def test_the_custom_layer_passes_its_check_and_parts_the_spirals(run, capsys):
    script = run("custom_layer.py")

    points, labels = script["spirals"](500)
    assert "Passed." in capsys.readouterr().out.splitlines()
    assert np.mean(script["net"](points).get().argmax(axis=1) == labels) > 0.97


def test_the_gan_draws_the_digits_that_it_is_asked_for(run):
    script = run("gan.py", "--steps", 250)

    assert np.mean(script["nearest"] == script["wanted"]) > 0.6
