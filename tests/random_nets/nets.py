"""Random nets of blocks of layers, and data for them."""

import math

import numpy as np

from puzzle import modules as m
from puzzle.containers import Graph, toGraph
from tests.random_nets.costs import COSTS, targetFor
from tests.random_nets.layers import LayerMaker
from tests.random_nets.lists import lone
from tests.random_nets.oracle import F
from tests.random_nets.pieces import chain, fork, sideBySide, swap


class Twins(LayerMaker):
    """`net` and PyTorch's equal `function`. The seed fixes their form, and `draw` chooses other numbers for it."""

    def __init__(self, seed, draw):
        super().__init__(seed, draw)
        pick = self.rng.choice

        if self.inputs == 1:
            pieces = self.stem()
        else:  # Siamese towers.
            pieces = [sideBySide(self.twice(lambda: chain(self.stem()))), self.join([self.maps] * 2)]
        blocks = [self.plain, self.resized, self.resized, self.residual, self.branches, self.graph, self.tied]
        blocks += [self.resized] * 5 * (self.form in ("maps1", "maps3"))  # These have fewer nets to cover their layers.
        for _ in range(self.rng.randint(2, 4)):
            pieces += pick(blocks)()

        self.heads = []  # Each one's cost, number of outputs and sizes.
        if self.chance(0.15):
            before = self.maps, self.sizes
            first = self.head()
            self.maps, self.sizes = before
            pieces += fork([chain(first), chain(self.head())])
        else:
            pieces += self.head()
        self.net, self.function = chain(pieces)
        if self.chance(0.15):
            self.net = toGraph(self.net)
            self.kinds.add("toGraph")
        self.kinds |= {type(module).__name__ for module in self.net.getAllByType(m.Module)}

    # Lists of pieces.

    def stem(self):
        if not self.words:
            return self.plain()
        layer = self.register(module := m.Embedder(self.words, None, self.maps))
        return [(module, lambda x: F.embedding(x.clamp(min=0), layer["W"]) * (x >= 0)[..., None])]

    def plain(self, outmaps=None, activates=True):
        """It keeps the size."""
        outmaps = outmaps or self.rng.choice([*self.widths, min(self.maps, 33)])
        if self.form.startswith("maps"):
            pieces = [self.conv(outmaps)]
        elif self.form == "vector" or self.chance(0.2):
            pieces = [self.linear(outmaps)]
        else:
            pieces = self.rng.choice(
                [
                    lambda: [self.attention()],
                    lambda: [self.attention()],
                    lambda: [swap(0, 1), *self.rnn(outmaps), swap(0, 1)],
                    lambda: [swap(1, 2), self.conv(outmaps), swap(1, 2)],
                ]
            )()
            pieces += [self.linear(outmaps)] if self.maps != outmaps else []
        pieces += self.norm() if self.chance(0.5) else []
        return [*pieces, self.activation()] if activates and self.chance(0.85) else pieces

    def resized(self):
        if not self.form.startswith("maps"):
            return self.plain()
        outmaps = self.rng.choice(self.widths)
        mayGrow = max(map(math.prod, self.sizes)) * 2**self.rank * max(self.maps, outmaps) < 5000 * max(
            1, self.rank - 1
        )
        kind = self.rng.choice(
            ["strided", "pooled", "pooled", "pooledFirst"] + ["deconv", "deconv", "upsample"] * mayGrow
        )
        if kind == "pooled":
            return self.plain() + self.pool()
        if kind == "pooledFirst":
            return [self.conv(outmaps, keepsSize=False), *self.pool(), self.activation()]
        if kind == "upsample" and self.rank > 1:
            return [self.upsample()]
        first = self.conv(outmaps, keepsSize=False) if kind == "strided" else self.deconv(outmaps)
        return [first, *(self.norm() if self.chance(0.5) else []), self.activation()]

    def residual(self):
        maps = self.maps
        body = (self.plain() if self.chance(0.5) else []) + self.plain(maps, activates=False)
        shortcut = chain(self.plain(maps, activates=False)) if self.chance(0.3) else (m.Identity(), lambda x: x)
        return [*fork(self.rng.sample([chain(body), shortcut], 2)), (m.Add(), sum), self.activation()]

    def branches(self):
        maps, pieces, widths = self.maps, [], []
        for _ in range(self.rng.choice([2, 2, 3])):
            self.maps = maps
            pieces.append(chain(self.plain()) if self.chance(0.8) else (m.Identity(), lambda x: x))
            widths.append(self.maps)
        return [*fork(pieces), self.join(widths)]

    def tied(self):
        maps = self.maps
        pair = self.twice(lambda: chain(self.plain(maps)))
        return pair if self.chance(0.6) else [*fork(pair), self.join([maps] * 2)]

    def graph(self):
        nodes, widths, steps, loose = [m.Identity().node()], [self.maps], [], {0}

        def add(piece, parents):
            nodes.append(piece[0].node(*(nodes[n] for n in parents)))
            widths.append(self.maps)
            steps.append((piece[1], parents))
            loose.difference_update(parents)
            loose.add(len(steps))

        taps = [0]  # The nodes that others may branch from.
        for _ in range(self.rng.randint(2, 3)):
            if len(taps) > 1 and self.chance(0.4):
                parents = self.rng.sample(taps, 2)
                add(self.join([widths[n] for n in parents]), parents)
            else:
                self.maps = widths[parent := self.rng.choice(taps)]
                for piece in self.plain(widths[0]):
                    add(piece, [parent])
                    parent = len(steps)
                    taps += [parent] if self.form != "sequence" else []  # A tap in mid-run must prevent fusing.
            taps = sorted({*taps, len(steps)})
        if len(loose) > 1:
            add(self.join([widths[n] for n in sorted(loose)]), sorted(loose))

        def run(x):
            values = [x]
            for function, parents in steps:
                values.append(function([values[n] for n in parents] if len(parents) > 1 else values[parents[0]]))
            return values[-1]

        self.kinds.add("Graph")
        return [(Graph(nodes[0], nodes[-1]), run)]

    def head(self):
        outputs, cost, pieces, sizes = self.rng.randint(2, 5), self.rng.choice(list(COSTS)), [], [()] * len(self.sizes)
        self.kinds.add(cost)
        if self.form == "sequence" and self.chance(0.4):
            pieces = [swap(0, 1), *self.rnn(self.rng.choice(self.widths), getSequences=False)]
        elif self.rank:
            pieces = [swap(1, 2)] if self.form == "sequence" else []
            if self.chance(0.25):  # An answer at each position.
                self.heads.append((cost, outputs, self.sizes))
                return [*pieces, self.conv(outputs)]
            if len(self.sizes) == 1:
                pieces.append((m.Flatten(), lambda x: x.flatten(1)))
                self.maps *= math.prod(self.sizes[0])
            else:
                pieces.append((m.GlobalAvgPool(), lambda x: x.flatten(2).mean(2)))
        self.heads.append((cost, outputs, sizes))
        return [*pieces, self.linear(outputs)]

    # Data.

    def batch(self, count, size):
        """(data, target), for the input size of that number."""
        extent, draw = self.inSizes[size], self.numbers
        shape = (count, *extent, self.inMaps) if self.axis == 2 else (count, self.inMaps, *extent)
        data = [
            draw.integers(-1, self.words, shape[:2], np.int32)
            if self.words
            else draw.standard_normal(shape, np.float32)
            for _ in range(self.inputs)
        ]
        targets = [targetFor(cost, (count, outputs, *sizes[size]), draw) for cost, outputs, sizes in self.heads]
        return lone(data), lone(targets)
