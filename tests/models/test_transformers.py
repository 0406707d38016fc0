"""Each family beside `transformers`, on tiny models."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import puzzle
from puzzle.cost import MSE, CrossEntropy
from puzzle.errors import CheckpointError, ModuleError
from puzzle.handlers import Trainer
from puzzle.models import addLora, generate, mergeLora, pretrained, savePretrained
from puzzle.modules import Linear
from puzzle.optimizers import SGD, Adam
from tests.helpers import runPython
from tests.models.test_tokenizer import writeVocabulary
from tests.models.tiny import WORDS, editJson, greedyOf, inputsFor, outputsOf, publish, reloaded, torch
from tests.pytorch.oracle import assertNear
from tests.test_docs import ROOT

TRAINED = [
    "BertForSequenceClassification",
    "DistilBertForTokenClassification",
    "RobertaForMaskedLM",
    "XLMRobertaForSequenceClassification",
    "GPT2LMHeadModel",
    "LlamaForCausalLM",
    "ViTForImageClassification",
]
OTHERS = [f"{family}Model" for family in ("Bert", "DistilBert", "Roberta", "GPT2", "Llama", "ViT")]
OTHERS += [f"{family}ForTokenClassification" for family in ("Bert", "Roberta", "GPT2", "Llama")]
OTHERS += [f"{family}ForSequenceClassification" for family in ("DistilBert", "GPT2", "Llama")]
OTHERS += ["BertForMaskedLM", "DistilBertForMaskedLM"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 9.0}


def slowBut(cases, quick):
    return [case if case == quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def trainerOf(net, cost, optimizer):
    optimizer.setupOn(net)
    return Trainer(net, cost, optimizer, batchsize=4)


@pytest.mark.parametrize("architecture", TRAINED)
def test_two_steps_give_the_weights_of_transformers(architecture, tmp_path, rng):
    twin, data = publish(tmp_path / "old", architecture), inputsFor(architecture, rng)
    net, theirs = pretrained(tmp_path / "old"), torch.optim.SGD(twin.parameters(), 0.1)
    assertNear(net.predict(data), expected := outputsOf(twin, data))
    labels = rng.integers(3, size=expected.shape[:-1])
    labels = np.where(data < 0, -1, labels) if labels.ndim == 2 else labels

    trainer = trainerOf(net, CrossEntropy(ignore=-1, axis=-1), SGD(0.1))
    for _ in range(2):
        trainer.trainFromHost(data, labels)
        theirs.zero_grad()
        logits = outputsOf(twin, data).flatten(0, -2)
        torch.nn.functional.cross_entropy(logits, torch.tensor(labels).flatten(), ignore_index=-1).backward()
        theirs.step()

    savePretrained(puzzle.load(net.save()), tmp_path / "new")
    ours = reloaded(architecture, tmp_path / "new").state_dict()
    for key, weights in twin.state_dict().items():
        assertNear(ours[key].numpy(), weights)
    assert not torch.allclose(outputsOf(twin, data), expected, atol=1e-2)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *((architecture, {}) for architecture in OTHERS),
        ("BertForMaskedLM", {"tie_word_embeddings": False, "hidden_act": "relu", "layer_norm_eps": 0.1}),
        ("RobertaForMaskedLM", {"pad_token_id": 2, "hidden_act": "silu"}),
        ("DistilBertModel", {"sinusoidal_pos_embds": True, "activation": "relu"}),
        ("GPT2LMHeadModel", {"scale_attn_weights": False, "n_inner": 7, "tie_word_embeddings": False}),
        ("GPT2Model", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu_fast"}),
        ("LlamaForCausalLM", {"head_dim": 6, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("LlamaModel", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}}),
        ("LlamaModel", {"head_dim": 12, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 20}}),
        ("ViTModel", {"qkv_bias": False, "patch_size": [4, 2], "pooler_output_size": 5}),
        ("LlamaForCausalLM", {"dtype": torch.bfloat16, "shard": "2KB"}),
        ("GPT2LMHeadModel", {"dtype": torch.float16, "shard": "4KB"}),
    ],
)
def test_heads_and_settings_are_followed_and_saved(architecture, settings, tmp_path, rng):
    twin, data = publish(tmp_path / "old", architecture, **settings), inputsFor(architecture, rng)
    net = pretrained(tmp_path / "old")
    savePretrained(net, tmp_path / "new")

    assertNear(net(data).get(), expected := outputsOf(twin, data))
    assertNear(outputsOf(reloaded(architecture, tmp_path / "new"), data).detach().numpy(), expected)
    assert net.numOfParams() <= twin.num_parameters()


def test_a_config_of_the_older_form_gives_the_same_rotation(tmp_path, rng):
    rope = LLAMA3 | {"original_max_position_embeddings": 20}
    twin, ids = publish(tmp_path, "LlamaModel", rope_parameters=dict(rope)), inputsFor("Llama", rng)
    editJson(tmp_path / "config.json", rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)

    assertNear(pretrained(tmp_path).predict(ids), outputsOf(twin, ids))


@pytest.mark.parametrize("architecture", ["BertForMaskedLM", "GPT2LMHeadModel", "RobertaModel", "ViTModel"])
def test_a_new_head_sits_on_the_trained_body(architecture, tmp_path, rng):
    twin, data = publish(tmp_path / "old", architecture), inputsFor(architecture, rng)
    net = pretrained(tmp_path / "old", classes=["no", "sí"])
    savePretrained(net, tmp_path / "new")
    name = json.loads((tmp_path / "new/config.json").read_text())["architectures"][0]
    tuned = reloaded(name, tmp_path / "new")

    assertNear(net.predict(data), outputsOf(tuned, data))
    assertNear(pretrained(tmp_path / "new", task="states").predict(data), outputsOf(twin.base_model, data))
    assert net.labels == [*tuned.config.id2label.values()] == ["no", "sí"]
    assert 0.01 < net.head["output"].W.get().std() < 0.03
    assert pretrained(tmp_path / "old", classes=0).predict(data).shape == (4, 12)


@pytest.mark.parametrize("architecture", slowBut(TRAINED, "LlamaForCausalLM"))
def test_the_export_takes_any_batch_and_length(architecture, tmp_path, rng):
    onnxruntime = pytest.importorskip("onnxruntime")
    settings = {"num_hidden_layers": 1}
    twin, data = publish(tmp_path, architecture, **settings), inputsFor(architecture, rng)
    net = pretrained(tmp_path)
    puzzle.onnx.export(net, ("n", "t") if data.ndim == 2 else ("n", 3, 8, 8), tmp_path / "net.onnx")

    assertNear(onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": data})[0], outputsOf(twin, data))
    assert f"{net.numOfParams():,}" in str(net.summary(data.shape))


@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_sentences_are_pooled_as_their_files_say(mode, tmp_path, rng):
    twin, ids = publish(tmp_path, "BertModel", num_hidden_layers=1), inputsFor("Bert", rng)
    steps = ["Transformer", "Pooling", *["Normalize"] * (mode == "mean")]
    steps = [{"type": f"sentence_transformers.models.{x}", "path": "" if x == steps[0] else x} for x in steps]
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    (tmp_path / "Pooling").mkdir()
    editJson(tmp_path / "Pooling/config.json", pooling_mode=mode)
    rule = {
        "cls": lambda x: x[0],
        "max": lambda x: x.max(0).values,
        "mean": lambda x: x.mean(0) / x.mean(0).norm(),
        "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
        "weightedmean": lambda x: sum((n + 1) * row for n, row in enumerate(x)) / sum(range(len(x) + 1)),
        "lasttoken": lambda x: x[-1],
    }[mode]
    expected = torch.stack([rule(x[row >= 0]) for x, row in zip(outputsOf(twin, ids), ids, strict=True)])
    savePretrained(pretrained(tmp_path), tmp_path / "copy")
    assertNear((net := pretrained(tmp_path / "copy")).predict(ids), expected)

    if mode in ("max", "mean", "lasttoken"):
        puzzle.onnx.export(net, (4, 7), tmp_path / "net.onnx", fixedBatch=True)
        session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "net.onnx")
        assertNear(session.run(None, {"input": ids})[0], expected)


def test_pairs_have_segments_and_an_empty_text_disturbs_no_other(tmp_path, rng):
    twin, ids = publish(tmp_path, "BertForSequenceClassification"), inputsFor("Bert", rng)
    net, segments = pretrained(tmp_path), ((ids >= 0).cumsum(axis=1) > 2).astype(int)

    assertNear(net.predict([ids, segments]), outputsOf(twin, ids, segments))
    assertNear(net.predict(np.vstack([np.full(7, -1), ids]))[1:], outputsOf(twin, ids))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "LlamaForCausalLM"])
def test_the_gradients_pass_their_check(architecture, tmp_path, rng):
    publish(tmp_path, architecture, num_hidden_layers=1, attention_dropout=0.2, attention_probs_dropout_prob=0.2)
    net, ids = pretrained(tmp_path), inputsFor(architecture, rng)

    assert (report := puzzle.gradientCheck(net, ids, rng.normal(size=net(ids).shape), MSE())), report


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.ones((2, 3)), r"integer ids of shape \(N, T\), as a tokenizer gives, got float32"),
        (np.ones(3, int), r"integer ids of shape \(N, T\)"),
        (np.full((2, 3), -1), "all the ids are -1"),
        (np.full((2, 3), -100), "got -100"),
        (np.full((2, 3), WORDS), f"got {WORDS}"),
        (np.ones((1, 23), int), "text 0 has 23 tokens, but it takes at most 22"),
        ([np.ones((1, 3), int), np.ones((1, 2), int)], "segments in the shape of the ids"),
        ([np.array([[4, 5], [4, 1]]), np.array([[1, 1], [1, 0]])], "looks like a mask"),
    ],
)
def test_wrong_ids_are_explained(ids, message, tmp_path):
    publish(tmp_path, "RobertaModel")

    with pytest.raises(ModuleError, match=message):
        pretrained(tmp_path)(ids)


@pytest.mark.slow
def test_a_checkpoint_loads_in_a_program_that_has_not_used_the_models(tmp_path):
    publish(tmp_path, "GPT2LMHeadModel")
    addLora(pretrained(tmp_path)).save(tmp_path / "net.hdf")

    assert runPython(f"import puzzle; print(puzzle.load({str(tmp_path / 'net.hdf')!r}).task)").stdout == "language\n"


def test_a_net_that_its_config_no_longer_describes_is_not_published(tmp_path):
    publish(tmp_path, "BertForSequenceClassification")
    net = pretrained(tmp_path)
    net.blocks[1].feedForward.nonlinearity = puzzle.modules.SiLU()
    with pytest.raises(CheckpointError, match=r"'blocks\.1\.feedForward\.nonlinearity' is no longer as"):
        savePretrained(net, tmp_path / "new")

    net.head = Linear(12, 5)
    with pytest.raises(CheckpointError, match=r"no place for 'head\.W'"):
        savePretrained(net, tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_greedy_text_is_that_of_transformers(architecture, tmp_path, rng):
    twin, ids, columns = publish(tmp_path, architecture), inputsFor(architecture, rng), []
    twin.generation_config.eos_token_id = stop = int(greedyOf(twin, ids, 6)[1, -1])
    editJson(tmp_path / "generation_config.json", eos_token_id=[stop])
    (net := pretrained(tmp_path)).trainMode()

    new = generate(net, ids, 16, onTokens=columns.append)

    assert new.tolist() == greedyOf(twin, ids, 16).tolist()
    assert (new[1, -1], net.train) == (-1, True)
    assert np.array_equal(np.stack(columns, axis=1), new[:, : len(columns)])
    assert np.array_equal(generate(net, ids, 16, topK=1), new)
    assert generate(net, ids, 16, stopIds=[]).min() >= 0


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"topK": 3}, {"temperature": 0.7, "topK": 9, "topP": 0.6}])
def test_tokens_are_drawn_with_the_probabilities_of_transformers(options, tmp_path):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = outputsOf(publish(tmp_path, "LlamaForCausalLM"), prompt := np.array([[5, 9]]))[:, -1].detach()
    scores = TemperatureLogitsWarper(options.get("temperature", 1.0))(None, scores)
    scores = TopPLogitsWarper(options.get("topP", 1.0))(None, TopKLogitsWarper(options.get("topK", 99))(None, scores))
    puzzle.seed(0)
    drawn = generate(pretrained(tmp_path), prompt.repeat(3000, axis=0), 1, **options)

    shares, expected = np.bincount(drawn[:, 0], minlength=WORDS) / len(drawn), scores.softmax(1)[0].numpy()
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[expected == 0].any()


def test_what_cannot_be_generated_is_explained(tmp_path, caplog):
    publish(tmp_path, "GPT2LMHeadModel")
    editJson(tmp_path / "generation_config.json", repetition_penalty=1.2)
    net = pretrained(tmp_path)
    for ids, count, options, message in [
        ([[3, 4], [-1, -1]], 2, {}, r"at least one token, got prompts of \[2, 0\]"),
        ([[3, 4]], 24, {}, "pass the 24 that the net takes"),
        ([[3, 4]], 2, {"topP": 0}, "topP must be above 0"),
        ([[3, 4]], 2, {"temperature": -1}, "temperature must be"),
        ([[3, 99]], 2, {}, "got 99"),
    ]:
        with pytest.raises(ModuleError, match=message):
            generate(net, ids, count, **options)
    with pytest.raises(ModuleError, match="with its language head"):
        generate(pretrained(tmp_path, 2), [[3]], 2)
    assert "does not follow the repetition_penalty" in caplog.text


@pytest.mark.parametrize(("architecture", "classes"), [("GPT2LMHeadModel", None), ("BertModel", 3)])
def test_lora_trains_alone_and_merges(architecture, classes, tmp_path, rng):
    publish(tmp_path, architecture)
    net, ids = pretrained(tmp_path, classes), inputsFor(architecture, rng)
    first, paths = net.predict(ids), [*net.getVarTable().values()]
    addLora(net, ["query", "blocks.1.feedForward.*"], rank=2)
    np.testing.assert_allclose(net.predict(ids), first, atol=1e-6)
    before = {var: var.data.get() for var in net.getVarTable()}

    trainerOf(net, MSE(), Adam(0.02)).fit(ids, np.ones_like(first), epochs=4)

    changed = [names[0] for var, names in net.getVarTable().items() if (var.data.get() != before[var]).any()]
    ranked = [path for path in changed if 2 in net.getVar(path).data.shape]
    assert (len(ranked), sorted({*changed} - {*ranked})) == (8, ["head.output.W", "head.output.b"] * bool(classes))
    savePretrained(restored := puzzle.load(net.save()), tmp_path / "new")
    tuned = net.predict(ids)
    for other in (pretrained(tmp_path / "new"), mergeLora(restored), puzzle.load(mergeLora(net).save())):
        np.testing.assert_allclose(other.predict(ids), tuned, atol=1e-4)
        assert [*other.getVarTable().values()] == paths
    assert abs(tuned - first).max() > 0.05


@pytest.mark.parametrize(
    ("settings", "mean", "std"),
    [
        ({}, 0.5, 0.5),
        ({"do_rescale": False, "image_mean": 51, "image_std": [102] * 3}, 0.2, 0.4),
        ({"rescale_factor": 2 / 255, "do_normalize": False}, 0, 0.5),
    ],
)
def test_the_mean_and_std_of_a_vit_are_for_pixels_from_0_to_1(settings, mean, std, tmp_path):
    publish(tmp_path, "ViTModel")
    editJson(tmp_path / "preprocessor_config.json", do_resize=True, **settings)
    net = pretrained(tmp_path)

    assert_allclose([net.getAttr("mean"), net.getAttr("std")], [[mean] * 3, [std] * 3], rtol=1e-6)


def test_a_plain_model_that_was_made_to_embed_still_does_after_saving(rng, tmp_path):
    publish(tmp_path, "BertForMaskedLM")
    net, ids = pretrained(tmp_path, classes=0), inputsFor("Bert", rng)
    savePretrained(net, tmp_path / "saved")

    assert_allclose(pretrained(tmp_path / "saved").predict(ids), net.predict(ids), atol=1e-6)


@pytest.mark.parametrize(
    ("classes", "message"), [(["a", "b", "a"], "repeats 'a'"), ({0: "a"}, "a dict"), ({"a"}, "a set")]
)
def test_classes_with_no_one_name_for_each_number_are_refused(classes, message, tmp_path):
    with pytest.raises(ModuleError, match=message):
        pretrained(tmp_path, classes)


def test_padding_with_the_vocabularys_own_id_is_warned_of(tmp_path, caplog):
    publish(tmp_path, "BertModel")
    net = pretrained(tmp_path)

    net.predict(np.array([[5, 6, 7, 8], [5, 6, -1, -1]]))
    assert not caplog.text
    net.predict(np.array([[5, 6, 7, 8], [5, 6, 0, 0]]))
    assert "look padded with the id 0" in caplog.text


def test_a_summary_counts_the_attention_too(tmp_path):
    publish(tmp_path, "LlamaModel")
    summary = pretrained(tmp_path).summary((3, 5))

    weights, scores = 2 * 16 * 16 + 2 * 16 * 8 + 3 * 16 * 20, 2 * 5 * 16
    assert summary.operations == 2 * 2 * 3 * 5 * (weights + scores)
    assert "?" not in str(summary)


@pytest.mark.slow
def test_the_example_reads_a_table_as_a_spreadsheet_saves_it(tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnx")
    publish(tmp_path, "BertModel")
    writeVocabulary(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tune_text.py", "data.csv", "."])

    def run(table):
        Path("data.csv").write_text(table, "utf-8-sig")
        return runpy.run_path(str(ROOT / "examples/tune_text.py"))

    found = run('"Label"; Text \n' + 'pet; "the; cat"\n;\n  \nname ;Zoë\n' * 4)
    assert [row["text"] for row in found["rows"]] == ["the; cat", "Zoë"] * 4
    assert puzzle.onnx.load("classifier.onnx").predict(found["ids"]).shape == (8, 2)
    assert "['name', 'pet']" in capsys.readouterr().out
    for table, message in (("", "Line 1 must"), ("text,label\nthe cat, sat,pet\n", "the cat")):
        with pytest.raises(SystemExit, match=message):
            run(table)
