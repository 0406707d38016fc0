"""A transformer's files, as they may really come."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.errors import CheckpointError, ModuleError
from puzzle.models import pretrained
from tests.models.test_pretrained import editWeights, files
from tests.models.tiny import editJson, inputsFor, publish

WEIGHTS, NORM = "model.safetensors", "bert.embeddings.LayerNorm.bias"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    for architecture in ("BertForMaskedLM", "BertModel", "LlamaForCausalLM", "GPT2LMHeadModel", "ViTModel"):
        publish(root / architecture, architecture)
    return root


def setting(file="config.json", **changes):
    return lambda folder: editJson(folder / file, **changes)


def editBytes(edit):
    return lambda folder: (folder / WEIGHTS).write_bytes(edit((folder / WEIGHTS).read_bytes()))


def sharded(**places):
    def apply(folder):
        (folder / WEIGHTS).rename(folder / "one.safetensors")
        editJson(folder / f"{WEIGHTS}.index.json", weight_map=places)

    return apply


def steps(*kinds, path="pool"):
    listed = [{"type": f"models.{kind}", "path": path * bool(n)} for n, kind in enumerate(kinds)]
    return lambda folder: (folder / "modules.json").write_text(json.dumps(listed))


BERT_FAULTS = [
    (setting(model_type="mpnet"), "model_type in config.json must be one of bert, .* got 'mpnet'"),
    (setting(architectures=["BertForQuestionAnswering"]), "architectures .* unless you give classes"),
    (setting(position_embedding_type="relative_key"), "position_embedding_type .* must be 'absolute'"),
    (setting(is_decoder=True), "is_decoder"),
    (setting(add_cross_attention=True), "add_cross_attention"),
    (setting(pruned_heads={"0": [1]}), "pruned_heads"),
    (setting(auto_map={"AutoModel": "own.Model"}), "auto_map"),
    (setting(quantization_config={"bits": 4}), "quantization_config"),
    (setting(hidden_act="mish"), "hidden_act .* got 'mish'"),
    (setting(layer_norm_eps=None), "layer_norm_eps .* a number above 0, got None"),
    (setting(hidden_size="12"), "hidden_size .* an integer"),
    (setting(num_attention_heads=5), r"width \(12\) must divide"),
    (setting(num_hidden_layers=1), r"no place for 'bert\.encoder\.layer\.1\."),
    (setting(num_hidden_layers=3), r"lack 'encoder\.layer\.2\."),
    (setting(num_hidden_layers=10**9), "from 1 to 1,024"),
    (setting(vocab_size=2**31), "takes it past the .* weights"),
    (setting(vocab_size=40), r"has the shape \(37, 12\), but its config.json implies \(40, 12\)"),
    (setting(tie_word_embeddings=False), r"lack 'cls\.predictions\.decoder\.weight'"),
    (editWeights({"cls.predictions.decoder.weight": np.ones((37, 12))}), "differ, though tie_word_embeddings"),
    (editWeights({NORM: np.full(12, np.nan)}), "holds NaN"),
    (editWeights({NORM: np.ones(12, np.int8)}), "is of the type I8"),
    (editWeights({"crf.transitions": np.ones(2)}), r"no place for 'crf\.transitions'"),
    (editBytes(lambda content: content[:-9]), "cut short, damaged"),
    (editBytes(lambda _: b"version https://git-lfs.github.com/spec/v1"), "its header claims"),
    (editBytes(lambda content: content.replace(b"[37,12]", b"[99,99]")), "bytes for the shape"),
    (lambda folder: (folder / WEIGHTS).rename(folder / "pytorch_model.bin"), "A pickle .* is never read"),
    (sharded(a="../one.safetensors"), "must name safetensors files beside it"),
    (sharded(a="two.safetensors"), r"two\.safetensors.*No such file"),
    (sharded(a="one.safetensors"), r"'a' is in one\.safetensors, which lacks it"),
]


@pytest.mark.parametrize(
    ("architecture", "damage", "message"),
    [
        *(("BertForMaskedLM", *fault) for fault in BERT_FAULTS),
        ("BertModel", steps("Transformer", "Pooling", "Dense"), "lists Transformer, Pooling, Dense, but only"),
        ("BertModel", steps("Transformer", "Pooling", path="../other"), "a folder's plain name"),
        ("LlamaForCausalLM", setting(rope_scaling={"type": "yarn"}), "type in rope_scaling .* got 'yarn'"),
        ("LlamaForCausalLM", setting(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("LlamaForCausalLM", setting(num_key_value_heads=3), "must divide by its key-value heads"),
        ("GPT2LMHeadModel", setting(is_causal=False), "is_causal"),
        ("ViTModel", setting("preprocessor_config.json", image_mean=[0.5, None, 0.5]), "image_mean .* numbers"),
        ("ViTModel", setting("preprocessor_config.json", image_mean=[0.5, 0.5]), "image_mean .* one number or 3"),
        ("ViTModel", setting("preprocessor_config.json", image_std=[1, 0, 1]), "image_std .* above 0"),
    ],
)
def test_a_fault_is_named(architecture, damage, message, originals, tmp_path):
    damage(folder := shutil.copytree(originals / architecture, tmp_path / "model"))

    with pytest.raises(CheckpointError, match=f"^pretrained: .*{message}"):
        pretrained(folder)


@given(st.data())
def test_any_value_of_any_setting_gives_a_net_that_runs_or_a_clear_error(originals, data):
    folder = originals / data.draw(st.sampled_from(sorted(os.listdir(originals))))
    path, odd = folder / "config.json", [None, True, -1, 0, 1, 2.5, 10**30, float("nan"), "x", [], [1], {"a": 1}]
    clean = path.read_text()
    editJson(path, **{data.draw(st.sampled_from(sorted(json.loads(clean)))): data.draw(st.sampled_from(odd))})
    try:
        net = pretrained(folder)
    except CheckpointError:
        return
    finally:
        path.write_text(clean)
    assert np.isfinite(net.predict(inputsFor(folder.name, np.random.default_rng(0)))).all()


def test_old_names_and_an_edited_config_give_the_same_net(originals, tmp_path, rng):
    folder, ids = shutil.copytree(originals / "BertForMaskedLM", tmp_path / "model"), inputsFor("Bert", rng)
    tensors = files.load_file(folder / WEIGHTS) | {"bert.embeddings.position_ids": np.arange(9)}
    old = {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for key, x in tensors.items()}
    files.save_file(old, folder / WEIGHTS)
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-16", newline="\r\n")

    assert np.array_equal(pretrained(folder).predict(ids), pretrained(originals / "BertForMaskedLM").predict(ids))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "sequence"}, "give classes to get a new one"),
        ({"task": "language"}, "its weights lack 'cls"),
        ({"task": "states", "classes": 3}, "does not go with 3 classes"),
        ({"task": "other"}, "task must be one of states"),
        ({"classes": "3"}, "classes must be an integer"),
    ],
)
def test_a_head_that_cannot_be_had_is_explained(options, message, originals):
    with pytest.raises(ModuleError, match=message):
        pretrained(originals / "BertModel", **options)
