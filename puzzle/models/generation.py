"""Continuing texts with a causal language model."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.array import GPUArray, numbersIn
from puzzle.core.notices import warnOnce
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.models.loading import GENERATION
from puzzle.models.transformers.base import Task, TextTransformer
from puzzle.models.transformers.batch import PADDING, Packed, checkIdsForm, integerInput
from puzzle.modules import Module
from puzzle.ops.attention import Attend, WriteRows
from puzzle.ops.op import currentTrace
from puzzle.plan.replay import Replays
from puzzle.plan.trace import Array, Trace
from puzzle.training.predictor import modesKept

OWNER = "generate"
# What a checkpoint may advise besides sampling, which is the caller's choice; each with the value that does nothing.
UNFOLLOWED = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0}
UNFOLLOWED |= dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), 0)
UNFOLLOWED |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings"), 0)


def generate(
    net: Module,
    ids: Any,
    maxTokens: int,
    *,
    temperature: float | None = None,
    topK: int | None = None,
    topP: float | None = None,
    stopIds: int | Sequence[int] | None = None,
    onTokens: Callable[[np.ndarray], object] | None = None,
) -> np.ndarray:
    """Continue each prompt of `ids` (N, T), which has -1 for padding, with a GPT-2 or a Llama from `pretrained`.

    It returns the new ids (N, maxTokens). A row ends with one of the `stopIds`, by default the model's own, and has -1
    after that. The likeliest token is taken, unless `temperature`, `topK` or `topP` is given. Then each is drawn, by
    NumPy's global generator, from the `topK` likeliest, and from the fewest of those whose probabilities reach `topP`.
    `onTokens` is called with each column (N,) as soon as it is known.
    """
    if not (isinstance(net, TextTransformer) and net.IS_CAUSAL and net.task == Task.language):
        raise ModuleError(f"{OWNER}: expected a GPT-2 or a Llama with its language head, got {net}")
    maxTokens = wholeNumber(OWNER, "maxTokens", maxTokens, 0)
    prompts, choose, stops = (
        _checkedPrompts(net, ids, maxTokens),
        _chooser(temperature, topK, topP),
        _stops(net, stopIds),
    )
    new, isOpen = np.full((len(prompts), maxTokens), PADDING, np.int32), np.ones(len(prompts), bool)
    cache = Cache(len(prompts), int((prompts != PADDING).sum(axis=1).max()) + maxTokens)

    with modesKept(net):
        net.evalMode()
        for column in new.T:
            if not np.isfinite(logits := cache.nextLogits(net, prompts)).all():
                raise ModuleError(f"{OWNER}: the scores that {net} gives are not all finite")
            chosen = choose(logits)
            column[isOpen] = chosen[isOpen]
            if onTokens is not None:
                onTokens(column.copy())
            isOpen &= ~np.isin(chosen, stops)
            if not isOpen.any():
                break
            prompts = chosen[:, None]  # Rows that have ended go on too, so that every step has the same shapes.
    return new


class Cache:
    """The keys and the values of every layer so far. Text n has the rows from n * `capacity` on."""

    def __init__(self, texts: int, capacity: int) -> None:
        self.starts, self.lengths, self._rows = np.arange(texts) * capacity, np.zeros(texts, int), texts * capacity
        self._arrays: list[GPUArray] = []
        self._replays = Replays()

    def nextLogits(self, net: TextTransformer, ids: np.ndarray) -> np.ndarray:
        """The scores (N, words) of the token that follows these, which follow all earlier ones."""
        trace = Trace(forBackward=False, replays=self._replays)
        token = currentTrace.set(trace)
        try:
            batch = Continuation(ids, self)
            logits = net.head(batch.last(net.states(batch)))
        finally:
            currentTrace.reset(token)
        self.lengths += batch.counts
        return np.asarray(trace.valuesOf(logits))

    def array(self, number: int, like: Array) -> GPUArray:
        if number == len(self._arrays):
            self._arrays.append(zeros((self._rows, like.shape[-1]), like.dtype))
        return self._arrays[number]


class Continuation(Packed):
    """Tokens that attend to the cache, after their own keys and values have joined it."""

    def __init__(self, ids: np.ndarray, cache: Cache) -> None:
        super().__init__(ids)
        self.positions = self.positions + cache.lengths.repeat(self.counts)
        self._places = integerInput(self.positions + cache.starts.repeat(self.counts))
        self._spans = integerInput(np.stack([self._starts, self.counts, cache.starts, cache.lengths + self.counts], 1))
        self._cache, self._numbers = cache, itertools.count()

    def attend(self, op: Attend, q: Array, k: Array, v: Array, draw: int | None) -> Array:
        keys, values = (WriteRows()(self._cache.array(next(self._numbers), x), self._places, x) for x in (k, v))
        return op(q, keys, values, None, draw, self._spans)


def _checkedPrompts(net: TextTransformer, ids: Any, maxTokens: int) -> np.ndarray:
    prompts = np.asarray(numbersIn(OWNER, ids, ModuleError))
    checkIdsForm(prompts)
    counts = (prompts != PADDING).sum(axis=1)
    if not len(counts) or not counts.all():
        raise ModuleError(f"{OWNER}: each prompt needs at least one token, got prompts of {counts.tolist()!s:.80}")
    if counts.max() + maxTokens - 1 > net.longest:
        fault = f"a prompt of {counts.max()} tokens and {maxTokens} more pass the {net.longest} that the net takes"
        raise ModuleError(f"{OWNER}: {fault}")
    return prompts


def _stops(net: TextTransformer, stopIds: Any) -> list[int]:
    advice = net.files.section(GENERATION) if net.files.has(GENERATION) else net.config
    if unfollowed := [key for key, usual in UNFOLLOWED.items() if (advice.values.get(key) or usual) != usual]:
        warnOnce(net, OWNER, f"{OWNER} does not follow the {' and '.join(unfollowed)} that its checkpoint advises")
    if stopIds is None:
        stopIds = (advice if advice.has("eos_token_id") else net.config).values.get("eos_token_id")
    stopIds = [] if stopIds is None else stopIds if np.iterable(stopIds) else [stopIds]
    return [wholeNumber(OWNER, "each of stopIds", stop, 0) for stop in stopIds]


def _chooser(temperature: float | None, topK: int | None, topP: float | None) -> Callable[[np.ndarray], np.ndarray]:
    heat = 1.0 if temperature is None else realNumber(OWNER, "temperature", temperature)
    most = None if topK is None else wholeNumber(OWNER, "topK", topK)
    if topP is not None and not 0 < realNumber(OWNER, "topP", topP) <= 1:
        raise ModuleError(f"{OWNER}: topP must be above 0 and at most 1, got {topP!r}")
    if not heat or (temperature, topK, topP) == (None, None, None):
        return lambda logits: logits.argmax(axis=1)

    def draw(logits: np.ndarray) -> int:
        candidates = np.argpartition(-logits, min(most or len(logits), len(logits)) - 1)[:most]
        candidates = candidates[np.argsort(-logits[candidates])]
        with np.errstate(over="ignore", under="ignore"):
            sums = np.exp((logits[candidates].astype(float) - logits.max()) / heat).cumsum()
        total = sums[np.searchsorted(sums, (topP or 1) * sums[-1])]
        return int(candidates[np.searchsorted(sums, np.random.random() * total)])

    return lambda logits: np.array(list(map(draw, logits)))
