"""From texts to the ids that a published model takes, and back."""

import io
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.checkpoint.hdf import explaining
from puzzle.core.arguments import wholeNumber
from puzzle.core.extras import importExtra
from puzzle.core.files import writeAtomically
from puzzle.core.notices import warnOnce
from puzzle.errors import CheckpointError, DatasetError
from puzzle.models.config import LARGEST_SIZE, Config
from puzzle.models.hub import Source
from puzzle.models.loading import SENTENCES
from puzzle.models.transformers.batch import PADDING

OWNER = "tokenizer"
RULES, SETTINGS, VOCABULARY, ADDED = "tokenizer.json", "tokenizer_config.json", "vocab.txt", "added_tokens.json"
WORDPIECE_CLASSES = [f"{family}Tokenizer{kind}" for family in ("Bert", "DistilBert") for kind in ("", "Fast")]
BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class Tokenizer:
    """What `tokenizer` gives. `maxLength` is the most tokens that its model was trained on, or None."""

    def __init__(self, rules: Any, settings: Config, sentences: Config) -> None:
        self._rules, self._settings, self._sentences = rules, settings, sentences
        self._side = settings.choice("truncation_side", "right", ("left", "right"))
        self._lowers = sentences.flag("do_lower_case", False)
        self.maxLength: int | None = None
        if sentences.has("max_seq_length"):
            self.maxLength = sentences.size("max_seq_length")
        elif isinstance(most := settings.values.get("model_max_length"), int) and most < LARGEST_SIZE:
            self.maxLength = settings.size("model_max_length")  # A huge number stands for no limit.
        rules.no_padding()

    def __str__(self) -> str:
        return OWNER

    def __call__(self, texts: Any, seconds: Any = None, *, maxLength: int | None = None) -> Any:
        """The ids (N, T) of a text or of N texts, as int32, with -1 after the shorter ones.

        Longer texts are cut to `maxLength` tokens, by default the model's. For pairs give the `seconds` too, or a list
        of tuples. The result is then [ids, segments], which a net takes as it is.
        """
        items = _itemsOf(texts)
        if seconds is not None:
            if len(others := _itemsOf(seconds)) != len(items):
                raise DatasetError(f"{OWNER}: expected a second text for each of {len(items)}, got {len(others)}")
            items = list(zip(items, others, strict=True))
        arePairs = bool(items) and _isPair(items[0])
        inputs = [self._checked(number, item, arePairs) for number, item in enumerate(items)]

        least = self._rules.num_special_tokens_to_add(arePairs) + 1 + arePairs
        limit = self.maxLength if maxLength is None else wholeNumber(OWNER, "maxLength", maxLength, least, DatasetError)
        self._rules.enable_truncation(min(limit or LARGEST_SIZE, LARGEST_SIZE), direction=self._side)
        encodings = self._rules.encode_batch(inputs)
        if maxLength is None and (cut := sum(bool(encoding.overflowing) for encoding in encodings)):
            warnOnce(
                self, "cut", f"{cut} of the texts were cut to the model's {limit} tokens; maxLength sets the limit"
            )
        ids = _padded([encoding.ids for encoding in encodings], PADDING)
        return [ids, _padded([encoding.type_ids for encoding in encodings], 0)] if arePairs else ids

    def decode(self, ids: Any, *, keepSpecial: bool = False) -> Any:
        """The text of ids (T,), or a list of texts for (N, T). Padding is left out, and so are marks such as [SEP]."""
        values = np.asarray(ids)
        if values.ndim not in (1, 2) or (values.size and (values.dtype.kind not in "iu" or values.min() < PADDING)):
            got = f"{values.dtype} {values.shape}"
            raise DatasetError(f"{OWNER}: expected integer ids from -1 up, of shape (T,) or (N, T), got {got}")
        if values.max(initial=0) >= LARGEST_SIZE:
            raise DatasetError(f"{OWNER}: {values.max()} is too large to be an id")
        rows = [row[row != PADDING].tolist() for row in np.atleast_2d(values)]
        texts = self._rules.decode_batch(rows, skip_special_tokens=not keepSpecial)
        return texts if values.ndim == 2 else texts[0]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write its files, as for the folder of `savePretrained`."""
        self._rules.no_truncation()
        contents = {RULES: self._rules.to_str(), SETTINGS: json.dumps(self._settings.values, indent=2)}
        contents |= {SENTENCES: json.dumps(self._sentences.values, indent=2)} if self._sentences.values else {}
        with explaining(OWNER, "write", folder):
            for name, content in contents.items():
                writeAtomically(Path(folder, name), content.encode())

    def _checked(self, number: int, item: Any, isPair: bool) -> Any:
        if _isPair(item) != isPair or not all(isinstance(text, str) for text in (item if isPair else [item])):
            raise DatasetError(
                f"{OWNER}: item {number} must be {'a pair of texts' if isPair else 'a text'}, got {item!r:.80}"
            )
        texts = [text.lower() if self._lowers else str(text) for text in (item if isPair else [item])]
        try:
            "".join(texts).encode()
        except UnicodeError as error:
            raise DatasetError(f"{OWNER}: item {number} is not valid Unicode ({error})") from None
        return tuple(texts) if isPair else texts[0]


def tokenizer(nameOrFolder: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """The tokenizer of a model on Hugging Face or in a folder, from its tokenizer.json or from a BERT's vocab.txt."""
    library, source = importExtra("tokenizers", OWNER), Source(OWNER, nameOrFolder, revision)
    with source.explaining():
        settings, sentences = (source.config(x) if source.has(x) else Config({}, x) for x in (SETTINGS, SENTENCES))
        if source.has(RULES):
            text = source.text(RULES)
            try:
                rules = library.Tokenizer.from_str(text)
            except Exception as error:  # It raises nothing more exact.
                raise CheckpointError(f"its {RULES} is damaged ({error})") from error
        elif source.has(VOCABULARY):
            rules = _wordPieces(library, source, settings)
        else:
            raise CheckpointError(f"found neither {RULES} nor {VOCABULARY}; check the name, and the network")
        _follow(library, rules, settings)
        return Tokenizer(rules, settings, sentences)


def _follow(library: Any, rules: Any, settings: Config) -> None:
    """Where the two files disagree, `transformers` goes by the settings."""
    if isinstance(rules.normalizer, library.normalizers.BertNormalizer):
        for key, option in BERT_OPTIONS.items():
            if settings.has(key):
                setattr(rules.normalizer, option, settings.flag(key, True))
    if isinstance(rules.pre_tokenizer, library.pre_tokenizers.ByteLevel) and settings.has("add_prefix_space"):
        rules.pre_tokenizer.add_prefix_space = settings.flag("add_prefix_space", False)
    rules.encode_special_tokens = settings.flag("split_special_tokens", False)


def _wordPieces(library: Any, source: Source, settings: Config) -> Any:
    settings.choice("tokenizer_class", WORDPIECE_CLASSES[0], WORDPIECE_CLASSES)
    settings.require(do_basic_tokenize=True, never_split=None)
    lines = [line.rstrip(" \t\n") for line in io.StringIO(source.text(VOCABULARY), newline=None)]
    words, marks = {word: number for number, word in enumerate(lines)}, {}
    for role in ("unk", "sep", "cls", "pad", "mask"):
        mark = settings.values.get(f"{role}_token") or f"[{role.upper()}]"
        marks[f"{role}_token"] = mark = str(mark.get("content") if isinstance(mark, dict) else mark)
        if mark not in words and role in ("unk", "sep", "cls"):
            raise CheckpointError(f"its {VOCABULARY} has no line {mark!r}")
    built = library.BertWordPieceTokenizer(words, **marks)
    rules, added = library.Tokenizer.from_str(built.to_str()), source.config(ADDED) if source.has(ADDED) else Config({})
    for number, word in sorted((added.size(word, least=0), word) for word in added.values):
        rules.add_tokens([word])
        if rules.token_to_id(word) != number:
            added.refuse(word, f"{rules.token_to_id(word)}, to follow the words before it")
    return rules


def _itemsOf(texts: Any) -> list[Any]:
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Iterable) or isinstance(texts, bytes | dict | set) or hasattr(texts, "columns"):
        raise DatasetError(f"{OWNER}: expected a text, or a list or a column of them, got a {type(texts).__name__}")
    return list(texts)


def _isPair(item: Any) -> bool:
    return isinstance(item, tuple | list | np.ndarray) and len(item) == 2


def _padded(rows: list[list[int]], filler: int) -> np.ndarray:
    table = np.full((len(rows), max(map(len, rows), default=0)), filler, np.int32)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return table
