"""Published checkpoints beside `transformers`. They are downloaded by name."""

import csv
import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.text_sides import DECODER, ENCODER, FORTUNES, PROMPT, TOPICS, TRAINED_ON, fortunes
from puzzle.models import generate, pretrained, savePretrained, tokenizer
from tests.helpers import ROOT
from tests.models.tiny import greedyOf, outputsOf, torch, transformers
from tests.test_docs import runPage

pytestmark = pytest.mark.slow

TEXTS = ["Ada Lovelace wrote the first program in London, in 1843.", "Zoë's naïve 猫 liked it!", "No"]


def twinOf(name, architecture=None):
    architecture = architecture or transformers.AutoConfig.from_pretrained(name).architectures[0]
    return getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)


def assertWithin(ours, theirs, tolerance=2e-3):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "name",
    [
        "dslim/bert-base-NER",
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilgpt2",
        DECODER,
    ],
)
def test_the_ids_and_the_logits_are_those_of_transformers(name):
    ids, twin = tokenizer(name)(TEXTS), twinOf(name)
    assert [row[row >= 0].tolist() for row in ids] == transformers.AutoTokenizer.from_pretrained(name)(TEXTS).input_ids
    ids[2] = np.roll(ids[2], 3)

    assertWithin(pretrained(name).predict(ids), outputsOf(twin, ids))


def test_vit_gives_the_logits_of_transformers(rng):
    name, images = "google/vit-base-patch16-224", rng.uniform(-1, 1, (2, 3, 224, 224)).astype(np.float32)
    net = pretrained(name)

    assertWithin(net.predict(images), outputsOf(twinOf(name), images))
    assert (net.labels[1], net.getAttr("mean").tolist()) == ("goldfish, Carassius auratus", [0.5] * 3)


def test_pairs_are_ranked_as_by_transformers():
    name, questions = "cross-encoder/ms-marco-MiniLM-L6-v2", ["Who wrote the first program?"] * 3
    inputs = transformers.AutoTokenizer.from_pretrained(name)(questions, TEXTS, padding=True, return_tensors="pt")

    assertWithin(scores := pretrained(name).predict(tokenizer(name)(questions, TEXTS)), twinOf(name)(**inputs).logits)
    assert scores.argmax() == 0


def test_sentences_get_the_normalised_mean_also_from_a_saved_folder(tmp_path):
    savePretrained(pretrained(ENCODER), tmp_path)
    tokenizer(ENCODER).save(tmp_path)
    ids = tokenizer(tmp_path)(TEXTS)

    expected = torch.nn.functional.normalize(outputsOf(twinOf(ENCODER), ids).sum(1))
    assertWithin(pretrained(tmp_path).predict(ids), expected, 1e-5)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS[0]).input_ids == ids[0].tolist()


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", DECODER])
def test_greedy_text_is_the_same_token_for_token(name):
    ids = tokenizer(name)([PROMPT, PROMPT.replace("Tell me a long story about a lighthouse.", "Hi!"), TEXTS[0]])

    assert generate(pretrained(name), ids, 40).tolist() == greedyOf(twinOf(name), ids, 40).tolist()


@pytest.mark.cpuOnly
@pytest.mark.parametrize("name", [ENCODER, DECODER, "distilbert/distilgpt2"])
def test_loading_takes_little_more_memory_than_the_weights(name):
    command = [sys.executable, "-m", "benchmarks.text_sides", "puzzle", "load", name]
    sizes = json.loads(subprocess.run(command, stdout=subprocess.PIPE, cwd=ROOT, check=True).stdout)

    assert sizes["growth"] < 1.3 * sizes["weights"]


@pytest.mark.skipif(not os.path.isdir(FORTUNES), reason="it needs Debian's package fortunes")
def test_the_example_learns_the_topics_of_fortunes(tmp_path, monkeypatch):
    import onnxruntime

    texts, labels = fortunes()
    with open(tmp_path / "topics.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(texts[:TRAINED_ON], np.take(TOPICS, labels), strict=False)])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tune_text.py", "topics.csv"])
    runpy.run_path(str(ROOT / "examples/tune_text.py"))

    session, ids = (
        onnxruntime.InferenceSession("classifier.onnx"),
        tokenizer(ENCODER)(texts[TRAINED_ON:], maxLength=128),
    )
    accuracy = np.mean(session.run(None, {"input": ids.astype(np.int64)})[0].argmax(axis=1) == labels[TRAINED_ON:])
    print(f"Held-out accuracy in ONNX Runtime: {accuracy:.1%}")
    assert accuracy > 0.85


def test_the_page_runs_and_its_assertions_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert "Paris" in runPage("docs/transformers.md")["answer"]
