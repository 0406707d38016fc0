"""Tiny transformers with random weights, as `transformers` publishes them. Without it, their tests are skipped."""

import json

import numpy as np
import pytest

from tests.pytorch.oracle import torch

transformers = pytest.importorskip("transformers")
transformers.logging.disable_progress_bar()

WORDS, LONGEST = 37, 24
ENCODER = {"hidden_size": 12, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 20}
ENCODER |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TEXT = {"vocab_size": WORDS, "max_position_embeddings": LONGEST}
DECODER = TEXT | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "classifier_dropout": 0.0}
SETTINGS = {
    "Bert": ENCODER | TEXT,
    "XLMRoberta": ENCODER | TEXT,
    "Roberta": ENCODER | TEXT | {"type_vocab_size": 1},
    "DistilBert": TEXT | {"dim": 12, "n_heads": 3, "n_layers": 2, "hidden_dim": 20, "dropout": 0.0},
    "GPT2": DECODER | {"n_embd": 12, "n_head": 3, "n_layer": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "Llama": DECODER | {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2},
    "ViT": ENCODER | {"image_size": 8, "patch_size": 4},
}
SETTINGS["DistilBert"] |= {"attention_dropout": 0.0, "seq_classif_dropout": 0.0}
SETTINGS["GPT2"] |= {"attn_pdrop": 0.0}
SETTINGS["Llama"] |= {"num_hidden_layers": 2, "intermediate_size": 20}


def publish(folder, architecture, dtype=None, shard="1GB", **settings):
    """Its biases and norms are random too, or one that is left out would not show."""
    torch.manual_seed(0)
    family = next(name for name in SETTINGS if architecture.startswith(name))
    config = getattr(transformers, f"{family}Config")(**SETTINGS[family] | {"num_labels": 3} | settings)
    twin = getattr(transformers, architecture)(config).eval()
    with torch.no_grad():
        for weights in twin.parameters():
            weights.add_(0.25 * torch.randn_like(weights)).copy_(weights.to(dtype))
    twin.save_pretrained(folder) if dtype is None else _saveAs(twin, dtype, folder, shard)
    return twin


def _saveAs(twin, dtype, folder, shard):
    other = type(twin)(twin.config)
    other.load_state_dict(twin.state_dict())
    other.to(dtype).save_pretrained(folder, max_shard_size=shard)


def reloaded(architecture, folder):
    twin, notes = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values()), notes
    return twin


def editJson(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def inputsFor(architecture, rng):
    """Texts are padded on the right, on the left, on both sides and not at all. The first ids are special ones."""
    if architecture.startswith("ViT"):
        return rng.normal(size=(4, 3, 8, 8)).astype(np.float32)
    ids = rng.integers(3, WORDS, (4, 7))
    ids[0, 4:] = ids[1, :2] = ids[2, :1] = ids[2, 2:] = -1
    return ids


def outputsOf(twin, data, segments=None):
    """Each text runs alone and without its padding, so nothing here depends on masks. Padding gives zeros."""
    if data.dtype.kind == "f":
        return twin(torch.tensor(data))[0]
    rows = []
    for number, row in enumerate(data):
        extra = {} if segments is None else {"token_type_ids": torch.tensor(segments[number, row >= 0][None]).long()}
        output = twin(torch.tensor(row[row >= 0][None]).long(), **extra)[0][0]
        if output.ndim == 2:
            output = output.new_zeros(len(row), output.shape[1]).index_put((torch.tensor(row >= 0),), output)
        rows.append(output)
    return torch.stack(rows)


def greedyOf(twin, ids, count):
    new = np.full((len(ids), count), -1)
    for place, row in zip(new, ids, strict=True):
        prompt = torch.tensor(row[row >= 0][None]).long()
        found = twin.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
        place[: found.shape[1] - prompt.shape[1]] = found[0, prompt.shape[1] :].numpy()
    return new
