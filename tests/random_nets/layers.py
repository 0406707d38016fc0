"""Random layers, each as a piece."""

import functools
import math
import random

import numpy as np

from puzzle import modules as m
from tests.random_nets.oracle import F, torch
from tests.random_nets.pieces import Layer, Weight


class LayerMaker:
    """Draws the form of the data, and then layers that fit it.

    `maps` is the data's present width, and `sizes` its present extent for each input size that will come.
    """

    def __init__(self, seed, draw):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng([seed, draw])
        self.layers, self.kinds, self.partners = [], set(), None
        self.train, self.nearestKink = True, math.inf
        pick = self.rng.choice

        self.form = ["maps2", "maps1", "maps2", "sequence", "maps3", "maps2", "vector", "sequence"][seed % 8]
        self.rank = {"vector": 0, "maps1": 1, "sequence": 1, "maps2": 2, "maps3": 3}[self.form]
        self.axis = 2 if self.form == "sequence" else 1
        isWide = self.form != "maps3" and self.chance(0.3)  # Enough for Winograd's algorithm and for whole vectors.
        self.widths = [16, 17, 20, 24, 33] if isWide else [2, 3, 4, 5, 6, 8, 9]
        low, high = {1: (5, 19), 2: (6, 13), 3: (3, 7)}.get(self.rank, (0, 0))
        self.sizes = [tuple(self.rng.randint(low, high) for _ in range(self.rank)) for _ in range(pick([1, 2, 2, 2]))]
        self.inSizes, self.inMaps = self.sizes, pick([1, 3, *self.widths])
        self.words = pick([7, 30]) if self.form == "sequence" and self.chance(0.6) else None
        self.inputs, self.maps = pick([1] * 6 + [2]), self.inMaps

    def chance(self, p):
        return self.rng.random() < p

    def near(self, distances):
        distances = distances.detach().abs()
        distances = distances[distances > 1e-12]  # An exact tie is one for both sides.
        self.nearestKink = min(self.nearestKink, float(distances.min()) if len(distances) else math.inf)

    def register(self, module, fan=1, **options):
        """Name the module, and give it weights of our drawing, or those of its partner."""
        module.name = f"{type(module).__name__}{len(self.layers)}"
        self.kinds.add(type(module).__name__)
        layer, partner = Layer(module.name, {}, options), next(self.partners) if self.partners else None
        for var, (key,) in module.getVarTable().items():
            if partner and not type(module).__name__.startswith("BatchNorm"):
                module.setVar(key, partner[1].getVar(key))
                layer.weights[key] = partner[0].weights[key]
                self.kinds.add("tied")
            else:
                spread = fan**-0.5 if key.startswith("W") else 0.2
                values = self.numbers.normal(key == "scale", spread, var.data.shape).astype(np.float32)
                var.data.set(values)
                layer.weights[key] = Weight(torch.tensor(values, dtype=torch.float64, requires_grad=True), spread)
        self.layers.append((layer, module))
        return layer

    def twice(self, build):
        """Two pieces that are built alike and share their weights, but for those of batch norm."""
        start, first = (self.rng.getstate(), self.maps, self.sizes), len(self.layers)
        one = build()
        state, self.maps, self.sizes = start
        self.rng.setstate(state)
        self.partners = iter(self.layers[first:])
        other, self.partners = build(), None
        return [one, other]

    def linear(self, outsize):
        transposes = self.chance(0.2)
        module = m.Linear(self.maps, outsize, useBias=self.chance(0.8), transpose=transposes)
        layer, self.maps = self.register(module, self.maps), outsize
        return module, lambda x: F.linear(x, layer["W"] if transposes else layer["W"].T, layer["b"])

    def groupsFor(self, outmaps):
        common = math.gcd(self.maps, outmaps)
        groups = self.rng.choice([n for n in range(1, common + 1) if common % n == 0]) if self.chance(0.4) else 1
        self.kinds |= {"depthwise" if groups == self.maps == outmaps else "groups"} if groups > 1 else set()
        return groups

    def perAxis(self, *choices):
        if self.chance(0.7):
            return (self.rng.choice(choices),) * self.rank
        return tuple(self.rng.choice(choices) for _ in range(self.rank))

    def slide(self, size, stride, pad, dilation):
        """Move a window over the data, unless too little would be left."""
        axes = list(zip(size, stride, pad, dilation, strict=True))
        sizes = [
            tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, (k, s, p, d) in zip(extent, axes, strict=True))
            for extent in self.sizes
        ]
        fits = min(map(min, sizes)) >= 2
        self.sizes = sizes if fits else self.sizes
        return fits

    def conv(self, outmaps, keepsSize=True):
        size, dilation = self.perAxis(1, 3, 3, 3, 5 if self.rank < 3 else 3), self.perAxis(1, 1, 1, 2)
        stride, pad = (1,) * self.rank, tuple(d * (k // 2) for k, d in zip(size, dilation, strict=True))
        other = self.perAxis(1, 2, 3, 3, 4, 5), self.perAxis(1, 2, 2, 3), self.perAxis(0, 1, 2)
        if not keepsSize and self.slide(*other, dilation):
            size, stride, pad = other
        self.kinds |= {name for name, x in (("stride", stride), ("dilation", dilation)) if max(x) > 1}
        groups, kind = self.groupsFor(outmaps), getattr(m, f"Conv{self.rank}D")
        module = kind(self.maps, outmaps, size, stride, pad, dilation, useBias=self.chance(0.7), groups=groups)
        layer, self.maps = self.register(module, self.maps // groups * math.prod(size)), outmaps
        return module, self.filtering(layer, getattr(F, f"conv{self.rank}d"), size, stride, pad, dilation, groups)

    def deconv(self, outmaps):
        size, stride, dilation = self.perAxis(2, 3, 4), self.perAxis(1, 2, 2), self.perAxis(1, 1, 2)
        pad, postpad = self.perAxis(0, 1), tuple(self.rng.randrange(s) for s in stride)
        pad = pad if min(map(min, self.sizes)) > 2 else (0,) * self.rank
        axes = list(zip(size, stride, pad, dilation, postpad, strict=True))
        self.sizes = [
            tuple((n - 1) * s + d * (k - 1) + 1 - 2 * p + e for n, (k, s, p, d, e) in zip(extent, axes, strict=True))
            for extent in self.sizes
        ]
        groups, kind = self.groupsFor(outmaps), getattr(m, f"Deconv{self.rank}D")
        module = kind(self.maps, outmaps, size, stride, pad, dilation, postpad, useBias=self.chance(0.7), groups=groups)
        fan = max(1, self.maps // groups * math.prod(size) / math.prod(stride))
        layer, self.maps = self.register(module, fan), outmaps
        function = functools.partial(getattr(F, f"conv_transpose{self.rank}d"), output_padding=postpad)
        return module, self.filtering(layer, function, size, stride, pad, dilation, groups)

    def filtering(self, layer, function, size, stride, pad, dilation, groups):
        def run(x):
            W, b = layer["W"], None if layer["b"] is None else layer["b"].flatten()
            return function(x, W.reshape(*W.shape[:2], *size), b, stride, pad, dilation=dilation, groups=groups)

        return run

    def pool(self):
        rank, ones, isMax, includePad = self.rank, (1,) * self.rank, self.chance(0.6), self.chance(0.5)
        size, stride, pad = (2,) * rank, (2,) * rank, (0,) * rank
        if self.chance(0.45):
            size, stride, pad = self.perAxis(2, 3), self.perAxis(1, 2, 3), self.perAxis(0, 1)
        if not self.slide(size, stride, pad, ones):
            return []
        margins = [p for p in reversed(pad) for _ in range(2)]

        def average(x):
            sums, counts = (getattr(F, f"avg_pool{rank}d")(F.pad(y, margins), size, stride) for y in (x, x * 0 + 1))
            return sums if includePad else sums / counts

        def maximum(x):
            windows = F.pad(x.detach(), margins, value=-math.inf)
            for axis in range(rank):
                windows = windows.unfold(2 + axis, size[axis], stride[axis])
            self.near(windows.flatten(2 + rank).topk(2).values.diff())
            return getattr(F, f"max_pool{rank}d")(x, size, stride, pad)

        self.kinds.add(name := f"{'Max' if isMax else 'Avg'}Pool{rank}D")
        module = getattr(m, name)(size, stride, pad, **({} if isMax else {"includePad": includePad}))
        return [(module, maximum if isMax else average)]

    def upsample(self):
        scale, mode = self.rng.choice([2, 2, 3] if self.rank == 2 else [2]), self.rng.choice(["nearest", "linear"])
        self.sizes = [tuple(n * scale for n in extent) for extent in self.sizes]
        options = (
            {} if mode == "nearest" else {"mode": f"{'bi' if self.rank == 2 else 'tri'}linear", "align_corners": True}
        )
        self.kinds.add(name := f"Upsample{self.rank}D")
        return getattr(m, name)(scale, mode), lambda x: F.interpolate(x, scale_factor=scale, **options)

    def norm(self):
        maps, epsilon = self.maps, self.rng.choice([1e-3, 1e-2])
        if self.form == "sequence" or (self.form == "vector" and self.chance(0.4)):
            if maps < 4:  # So few values are too touchy to compare.
                return []
            layer = self.register(module := m.LayerNorm(maps, epsilon), epsilon=epsilon)
            return [
                (module, lambda x: F.layer_norm(x, [maps], layer["scale"], layer["bias"], layer.options["epsilon"]))
            ]
        if self.rank and self.chance(0.3):
            groups = self.rng.choice(
                [n for n in range(1, maps + 1) if maps % n == 0 and (n < maps or self.rank > 1)] or [1]
            )
            module = (
                m.InstanceNorm2D(maps, epsilon)
                if (groups, self.rank) == (maps, 2)
                else m.GroupNorm(groups, maps, epsilon)
            )
            layer = self.register(module, epsilon=epsilon)
            return [(module, lambda x: F.group_norm(x, groups, *scaleAndBias(layer), layer.options["epsilon"]))]

        first, least = self.rng.choice([(1.0, 0.1), (1.0, 0.3), (0.1, 0.1)])
        module = getattr(m, f"BatchNorm{self.rank}D" if self.rank else "BatchNorm")(maps, epsilon, first, least)
        layer = self.register(module, epsilon=epsilon, minFactor=least)
        layer.statistics = {"mean": torch.zeros(maps).double(), "var": torch.ones(maps).double()}

        def run(x):
            tracks = self.train and not layer.frozen
            layer.batches += tracks
            factor = max(first / max(layer.batches, 1), layer.options["minFactor"])
            running = (y if tracks else y.clone() for y in layer.statistics.values())
            return F.batch_norm(x, *running, *scaleAndBias(layer), tracks, factor, layer.options["epsilon"])

        return [(module, run)]

    def activation(self):
        others = ["leakyRelu", "clip", "tanh", "sigmoid", "elu", "softPlus", "Gelu", "SiLU", "PRelu", "MulAddConst"]
        self.kinds.add(kind := self.rng.choice(["relu"] * 8 + others))
        if kind == "MulAddConst":
            layer = self.register(module := m.MulAddConst(0.7, 0.1), a=0.7)
            return module, lambda x: layer.options["a"] * x + 0.1
        if kind == "PRelu":
            isShared = self.axis != 1 or self.chance(0.3)
            layer = self.register(module := m.PRelu(self.maps, sharedMaps=isShared))
            function, kinks = (lambda x: F.prelu(x, layer["slopes"])), [0]
        else:
            function, args, kinks = {
                "relu": (F.relu, (), [0]),
                "leakyRelu": (lambda x: F.leaky_relu(x, 0.2), (0.2,), [0]),
                "clip": (lambda x: F.hardtanh(x, -0.5, 1.5), (-0.5, 1.5), [-0.5, 1.5]),
                "tanh": (torch.tanh, (), []),
                "sigmoid": (torch.sigmoid, (), []),
                "elu": (F.elu, (), []),
                "softPlus": (F.softplus, (), []),
                "Gelu": (F.gelu, (), []),
                "SiLU": (F.silu, (), []),
            }[kind]
            module = getattr(m, kind)() if kind[0].isupper() else m.Activation(kind, args=args)

        def run(x):
            for kink in kinks:
                self.near(x - kink)
            return function(x)

        return module, run

    def attention(self):
        size = self.maps
        heads, causal = self.rng.choice([n for n in range(1, 5) if size % n == 0]), self.chance(0.5)
        module = m.MultiHeadAttention(size, heads, causal=causal, useBias=self.chance(0.7))
        layer = self.register(module, size, causal=causal)

        def run(x):
            q, k, v = (F.linear(x, layer[f"W{p}"].T, layer[f"b{p}"]).unflatten(2, (heads, -1)) for p in "qkv")
            y = F.scaled_dot_product_attention(
                *(z.transpose(1, 2) for z in (q, k, v)), is_causal=layer.options["causal"]
            )
            return F.linear(y.transpose(1, 2).flatten(2), layer["Wo"].T, layer["bo"])

        return module, run

    def rnn(self, hsize, getSequences=True):
        """It takes time first."""
        mode, depth, isBi = self.rng.choice(["lstm", "gru", "tanh"]), self.rng.choice([1, 1, 2]), self.chance(0.4)
        module = m.RNN(self.maps, hsize, depth, mode, "bi" if isBi else "uni", getSequences=getSequences)
        self.kinds.add(mode)
        W = module.getVar("W").data
        W.set(np.arange(W.size, dtype=np.float32))  # To see where each gate lies.
        gates, places = {"lstm": "ifco", "gru": "rih", "tanh": "i"}[mode], {}
        for j, views in module.params.items():
            suffix = f"l{j // (1 + isBi)}{'_reverse' * (j % (1 + isBi))}"
            for ours, theirs in {"w": "weight_ih", "r": "weight_hh", "bw": "bias_ih", "br": "bias_hh"}.items():
                places[f"{theirs}_{suffix}"] = torch.cat([torch.tensor(views[ours + g].get()) for g in gates]).long()
        kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU, "tanh": torch.nn.RNN}[mode]
        twin = kind(self.maps, hsize, depth, bidirectional=isBi).double()
        layer, self.maps = self.register(module, self.maps + hsize), hsize * (1 + isBi)

        def run(x):
            y, _ = torch.func.functional_call(twin, {key: layer["W"][at] for key, at in places.items()}, x)
            return y if getSequences else [y[-1, :, :hsize], y[0, :, hsize:]] if isBi else y[-1]

        ending = [(m.Concat(1), lambda xs: torch.cat(xs, 1))] if isBi and not getSequences else []
        return [(module, run), *ending]

    def join(self, widths):
        """Of branches with these numbers of maps."""
        kind = self.rng.choice(["Add", "Add", "Add", "Mul", "Concat"]) if len(set(widths)) == 1 else "Concat"
        self.maps = sum(widths) if kind == "Concat" else widths[0]
        self.kinds.add(kind)
        if kind == "Concat":
            return m.Concat(self.axis), functools.partial(torch.cat, dim=self.axis)
        return (m.Mul(), math.prod) if kind == "Mul" and len(widths) == 2 else (m.Add(), sum)


def scaleAndBias(layer):
    return layer["scale"].flatten(), layer["bias"].flatten()
