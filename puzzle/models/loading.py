"""From a published model's name to a net with its weights."""

import collections
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from puzzle.checkpoint.limits import FREE_UNITS, Allowance, weightsWithin
from puzzle.checkpoint.tensors import listed
from puzzle.core.arguments import oneOf, wholeNumber
from puzzle.errors import CheckpointError, ModuleError
from puzzle.models.config import Config
from puzzle.models.hub import CONFIG, Source
from puzzle.models.naming import Part, joinedShape, partsByKeys
from puzzle.models.shards import Stored, storedIn
from puzzle.models.timm import timmNet
from puzzle.models.transformers import FAMILIES
from puzzle.models.transformers.base import MOST_CLASSES, Task, TextTransformer, Transformer
from puzzle.models.transformers.pooling import STEPS, poolingFile
from puzzle.variable import Variable, weightsAboutToBeLoaded

OWNER = "pretrained"
GENERATION, PREPROCESSING, SENTENCES = "generation_config.json", "preprocessor_config.json", "sentence_bert_config.json"
CLASS_TASKS = (Task.sequence, Task.tokens)
OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}
# Tables that follow from the config, and the parts of pretraining that most heads do without.
UNUSED = re.compile(
    r"embeddings\.(position|token_type)_ids|.*\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq"
    r"|(pooler|cls\.seq_relationship)\..*"
)


def pretrained(
    nameOrFolder: str | os.PathLike[str],
    classes: int | Iterable[str] | None = None,
    *,
    revision: str | None = None,
    task: str | None = None,
) -> Any:
    """A published net with its trained weights, in eval mode.

    Give its name on Hugging Face, perhaps with a `revision`; or a folder that holds its config.json and its weights as
    safetensors. It may be a BERT, DistilBERT, RoBERTa, XLM-RoBERTa, GPT-2, Llama or ViT; or one of timm's ResNets,
    Wide ResNets or ResNeXts, such as "timm/resnet18.a1_in1k", which takes images of any size and ends in a Linear "fc".

    The net has the checkpoint's own head. With `classes`, a number or their names, it gets a new one with so many
    outputs; with 0, it has none, and gives the pooled features. A transformer's `task` chooses another kind of head:
    "sequence" (N, classes), "tokens" (N, T, classes), "language" (N, T, words), "embedding" (N, width), or "states"
    (N, T, width). Text goes in as ids (N, T), with -1 for padding on either side; see `tokenizer`.

    For a net of images, `net.getAttr` gives the "mean", "std" and "inputShape" that it was trained with, and for timm's
    the "cropShare" of a picture's side that it was tested on.
    """
    labels = _labelsOf(classes)
    wanted = None if task is None else oneOf(OWNER, "task", task, Task)
    source = Source(OWNER, nameOrFolder, revision)
    config = source.config()
    if isinstance(config.values.get("architecture"), str):
        if wanted is not None:
            raise ModuleError(f"{OWNER}: task is for transformers, but {source.name!r} is one of timm's models")
        return timmNet(source, config, None if labels is None else len(labels))
    if not config.has("model_type"):
        fault = "names no 'architecture' or 'model_type', so it is not of one of timm's models, nor of a transformer"
        raise CheckpointError(f"{OWNER}: {source.path(CONFIG)} {fault}")
    with source.explaining():
        net = _transformer(source, config, labels, wanted)
    net.evalMode()
    return net


def _labelsOf(classes: Any) -> list[str] | None:
    if classes is None:
        return None
    if isinstance(classes, Mapping | set | frozenset):
        got = type(classes).__name__
        raise ModuleError(f"{OWNER}: classes must be a number, or a list of names in the labels' order, got a {got}")
    if np.iterable(classes) and not isinstance(classes, str | bytes):
        counts = collections.Counter(map(str, classes))
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ModuleError(f"{OWNER}: classes must name each class once, but repeats {listed(repeated)}")
        return list(counts)
    if (count := wholeNumber(OWNER, "classes", classes, 0)) > MOST_CLASSES:
        raise ModuleError(f"{OWNER}: classes must be at most {MOST_CLASSES:,}, got {count:,}")
    return [f"LABEL_{n}" for n in range(count)]


def _transformer(source: Source, config: Config, labels: list[str] | None, wanted: Task | None) -> Transformer:
    family = FAMILIES[config.choice("model_type", None, FAMILIES)]
    own = _ownTask(family, config)
    task = _taskFor(source, config, own, labels, wanted)
    values = dict(config.values)
    if labels:
        values = {key: value for key, value in values.items() if key not in ("num_labels", "problem_type")}
        values["id2label"] = {str(n): label for n, label in enumerate(labels)}
        values["label2id"] = {label: n for n, label in enumerate(labels)}
    files = _filesFor(source, family, task)
    with weightsAboutToBeLoaded():
        family.checkConfig(config)  # Before the weights are downloaded.
        stored = {_plainKey(key, family.PREFIX): tensor for key, tensor in storedIn(source).items()}
        room = FREE_UNITS + sum(tensor.nbytes for tensor in stored.values())
        with weightsWithin(Allowance(room, "weights", f"a {CONFIG} beside weights of this size")):
            net = family(values, task.value, files)
    _fill(net, stored, hasNewHead=bool(labels), isWhole=labels is None and task == own)
    if not isinstance(net, TextTransformer):
        _noteInputs(net)
    return net


def _ownTask(family: type[Transformer], config: Config) -> Task | None:
    """None if the checkpoint's head is of a kind that cannot be had."""
    names = config.values.get("architectures") or [family.HEADS[Task.states].architecture]
    name = str(names[0] if isinstance(names, list) else names).replace("ForPreTraining", "ForMaskedLM")
    return next((task for task, head in family.HEADS.items() if head.architecture == name), None)


def _taskFor(source: Source, config: Config, own: Task | None, labels: list[str] | None, wanted: Task | None) -> Task:
    if labels is not None:
        task = wanted or (Task.embedding if not labels else Task.tokens if own == Task.tokens else Task.sequence)
        if task == Task.language or bool(labels) != (task in CLASS_TASKS):
            raise ModuleError(f"the task {task.value!r} does not go with {len(labels)} classes")
        return task
    if wanted in CLASS_TASKS and wanted != own:
        raise ModuleError(f"it has no head for the task '{wanted}'; give classes to get a new one")
    if (chosen := wanted or own) is None:
        config.refuse("architectures", "one with a supported head, unless you give classes or a task")
    return Task.embedding if wanted is None and own == Task.states and source.has(STEPS) else chosen


def _filesFor(source: Source, family: type[Transformer], task: Task) -> dict[str, Any]:
    names = [GENERATION] if task == Task.language else []
    if not issubclass(family, TextTransformer):
        names = [PREPROCESSING]
    elif task == Task.embedding and source.has(STEPS):
        pooling = poolingFile(steps := source.json(STEPS))
        extra = {SENTENCES: source.config(SENTENCES).values} if source.has(SENTENCES) else {}
        return {STEPS: steps, pooling: source.config(pooling).values, **extra}
    return {name: source.config(name).values for name in names if source.has(name)}


def _plainKey(key: str, prefix: str) -> str:
    """The same for a file with a head and for one without, and for old names."""
    stem, dot, ending = key.removeprefix(f"{prefix}.").rpartition(".")
    return stem + dot + OLD_ENDINGS.get(ending, ending)


def _fill(net: Transformer, stored: dict[str, Stored], hasNewHead: bool, isWhole: bool) -> None:
    """Unless the net `isWhole`, the file may have another head besides."""
    tensors = {tuple(_plainKey(key, net.PREFIX) for key in keys): parts for keys, parts in partsByKeys(net).items()}
    body = tuple({name.partition(".")[0] + "." for name in net.NAMES.values()})
    known = {key for keys in tensors for key in keys}
    spare = [x.key for key, x in stored.items() if key not in known and not UNUSED.fullmatch(key)]
    if spare := [key for key in spare if isWhole or _plainKey(key, net.PREFIX).startswith(body)]:
        raise CheckpointError(f"the net that its {CONFIG} describes has no place for {listed(sorted(spare))}")

    found: list[tuple[Stored, list[Part]]] = []
    for keys, parts in tensors.items():
        tensor = next((stored[key] for key in keys if key in stored), None)
        if tensor is not None and not (hasNewHead and parts[0].path == "head.output"):
            if tensor.shape != (shape := joinedShape(parts)):
                raise CheckpointError(f"{tensor.key!r} has the shape {tensor.shape}, but its {CONFIG} implies {shape}")
            found.append((tensor, parts))
    filled = {part.variable for _, parts in found for part in parts}
    absent = {keys[0]: parts[0] for keys, parts in tensors.items() if parts[0].variable not in filled}
    mayBeNew = ("pooler", "head.") if hasNewHead else ("pooler",)
    if missing := [key for key, part in absent.items() if not part.path.startswith(mayBeNew)]:
        raise CheckpointError(f"its weights lack {listed(missing)}")

    sources: dict[Variable, Stored] = {}
    for tensor, parts in found:
        if (twin := sources.setdefault(parts[0].variable, tensor)) is not tensor:
            _checkTied(twin, tensor)
            continue
        for rows, values in tensor.chunks():
            for part, columns in zip(parts, np.split(values, len(parts), axis=-1), strict=True):
                part.put(rows, columns)
    for part in absent.values():
        if part.name == "W":
            spread, data = net.config.number("initializer_range", 0.02), part.variable.data
            data.set(np.random.normal(0, spread, data.shape))
    net.newLayers = tuple(dict.fromkeys(part.path for part in absent.values() if part.path != "pooler"))


def _checkTied(first: Stored, second: Stored) -> None:
    if not all(np.array_equal(a, b) for (_, a), (_, b) in zip(first.chunks(), second.chunks(), strict=True)):
        raise CheckpointError(
            f"{first.key!r} and {second.key!r} differ, though tie_word_embeddings in its {CONFIG} makes them one"
        )


def _noteInputs(net: Any) -> None:
    net.setAttr("inputShape", np.array(net.imageShape))
    if not net.files.has(PREPROCESSING):
        return
    preparation, maps = Config(net.files.section(PREPROCESSING).values, PREPROCESSING), net.imageShape[0]
    # Ours are for pixels from 0 to 1, and the file's for pixels from 0 to this.
    brightest = 255 * (preparation.number("rescale_factor", 1 / 255) if preparation.flag("do_rescale", True) else 1)
    for name, neutral in (("mean", 0.0), ("std", 1.0)):
        key, values = f"image_{name}", np.array(neutral)
        if preparation.flag("do_normalize", True):
            values = preparation.numbers(key) if key in preparation.values else np.array(0.5)
        if values.size not in (1, maps) or (name == "std" and values.min() <= 0):
            preparation.refuse(key, f"one number or {maps}" + ", above 0" * (name == "std"))
        net.setAttr(name, np.full(maps, values / brightest))
