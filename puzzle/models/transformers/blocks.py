"""What all the families are made of. A `Batch` is no array, so the blocks' `forward` is called by its name."""

from collections.abc import Callable
from functools import partial

from puzzle.containers import Model, Sequential
from puzzle.errors import ModuleError
from puzzle.kernels.random import globalRng
from puzzle.models.config import Config
from puzzle.models.transformers.batch import Batch
from puzzle.modules import Activation, Dropout, Embedder, Gelu, LayerNorm, Linear, Module, SiLU
from puzzle.ops.attention import Attend, Rotate
from puzzle.plan.trace import Array

Rotation = tuple[Array, Array]  # The cosines and the sines of each token's angles.

ACTIVATIONS: dict[str, Callable[[], Module]] = {
    "gelu": Gelu,
    "gelu_fast": partial(Gelu, approximate="tanh"),
    "gelu_new": partial(Gelu, approximate="tanh"),
    "gelu_python": Gelu,
    "gelu_pytorch_tanh": partial(Gelu, approximate="tanh"),
    "relu": partial(Activation, "relu"),
    "silu": SiLU,
    "swish": SiLU,
    "tanh": partial(Activation, "tanh"),
}


class Attention(Model):
    """Self-attention. With fewer `keyHeads` than `heads`, each serves a group. `gain` multiplies the scores."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        keyHeads: int | None = None,
        headSize: int | None = None,
        causal: bool = False,
        gain: float = 1.0,
        dropout: float = 0.0,
        useBias: bool = True,
        useOutputBias: bool = True,
    ) -> None:
        super().__init__()
        self.heads, self.keyHeads, self.headSize = heads, keyHeads or heads, headSize or width // heads
        self.causal, self.gain, self.dropout = causal, gain, dropout
        if headSize is None and width % heads:
            raise ModuleError(f"its width ({width}) must divide by its attention heads ({heads})")
        if heads % self.keyHeads:
            raise ModuleError(f"its attention heads ({heads}) must divide by its key-value heads ({keyHeads})")
        self.query = Linear(width, heads * self.headSize, useBias=useBias)
        self.key = Linear(width, self.keyHeads * self.headSize, useBias=useBias)
        self.value = Linear(width, self.keyHeads * self.headSize, useBias=useBias)
        self.output = Linear(heads * self.headSize, width, useBias=useOutputBias)

    def forward(self, x: Array, batch: Batch, rotation: Rotation | None = None) -> Array:
        q, k, v = self.query(x), self.key(x), self.value(x)
        if rotation is not None:
            q, k = Rotate(self.heads)(q, *rotation), Rotate(self.keyHeads)(k, *rotation)
        if self.gain != 1:
            q = q * self.gain
        dropout = self.dropout if self.train else 0.0
        key, draw = (globalRng._key, globalRng._nextDraw()) if dropout else (0, None)
        y: Array = self.output(batch.attend(Attend(self.heads, self.causal, dropout, key), q, k, v, draw))
        return y


class FeedForward(Model):
    """down(activation(up(x))); or, if it is `gated`, down(activation(gate(x)) * up(x))."""

    def __init__(self, width: int, inner: int, activation: str, gated: bool = False, useBias: bool = True) -> None:
        super().__init__()
        self.gate = Linear(width, inner, useBias=useBias) if gated else None
        self.up = Linear(width, inner, useBias=useBias)
        self.nonlinearity = ACTIVATIONS[activation]()
        self.down = Linear(inner, width, useBias=useBias)

    def forward(self, x: Array) -> Array:
        inner = self.nonlinearity(self.up(x)) if self.gate is None else self.nonlinearity(self.gate(x)) * self.up(x)
        y: Array = self.down(inner)
        return y


class Block(Model):
    """Attention and then a feed-forward net, each added to its input. The norms come after those sums."""

    def __init__(
        self, attention: Attention, feedForward: FeedForward, norms: list[Module], dropouts: tuple[float, float]
    ) -> None:
        super().__init__()
        self.attention, self.feedForward = attention, feedForward
        self.attentionNorm, self.feedForwardNorm = norms
        self.attentionDropout, self.feedForwardDropout = map(dropping, dropouts)

    def forward(self, x: Array, batch: Batch, rotation: Rotation | None = None) -> Array:
        x = self.attentionNorm(x + self.attentionDropout(self.attention.forward(x, batch, rotation)))
        y: Array = self.feedForwardNorm(x + self.feedForwardDropout(self.feedForward(x)))
        return y


class PreNormBlock(Block):
    """The same, with each norm at the start of its branch."""

    def forward(self, x: Array, batch: Batch, rotation: Rotation | None = None) -> Array:
        x = x + self.attentionDropout(self.attention.forward(self.attentionNorm(x), batch, rotation))
        y: Array = x + self.feedForwardDropout(self.feedForward(self.feedForwardNorm(x)))
        return y


def dropping(share: float) -> Callable[[Array], Array]:
    """A share of 0 needs no layer, which would still draw its masks."""
    return Dropout(share) if share else _unchanged


def _unchanged(x: Array) -> Array:
    return x


def named(**layers: object) -> Sequential:
    """These layers in a row, without the dropouts that drop nothing."""
    net = Sequential()
    for name, layer in layers.items():
        if isinstance(layer, Module):
            layer.name = name
            net.append(layer)
    return net


def wordScores(words: Embedder, isTied: bool, useBias: bool = False) -> Linear:
    """The last layer of a language model, whose W is laid out as that of its embeddings, and may be the same."""
    count, width = words.W.shape
    layer = Linear(width, count, useBias=useBias, empty=isTied, transpose=True)
    if isTied:
        layer._createVariables(None, (count,))
        layer.setVar("W", words.getVar("W"))
    return layer


def maskedWordsHead(config: Config, words: Embedder, activation: str, epsilon: float) -> Sequential:
    width = words.W.shape[1]
    return named(
        dense=Linear(width, width),
        nonlinearity=ACTIVATIONS[activation](),
        norm=LayerNorm(width, epsilon),
        output=wordScores(words, config.flag("tie_word_embeddings", True), useBias=True),
    )


def classifierDropout(config: Config, default: float) -> Callable[[Array], Array]:
    return dropping(config.share("classifier_dropout", 0) if config.has("classifier_dropout") else default)
