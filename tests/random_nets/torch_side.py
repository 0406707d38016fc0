"""A script, carried out by PyTorch."""

import copy
import math

from tests.random_nets.costs import COSTS
from tests.random_nets.lists import each, several
from tests.random_nets.oracle import asTensor, torch
from tests.random_nets.script import Side
from tests.random_nets.update_rules import OPTIMIZERS, stepOf


def sumOfMeans(batches):
    """A batch has a value and a count for each head."""
    return sum(sum(x * n for x, n in head) / sum(n for _, n in head) for head in zip(*batches, strict=True))


class TorchSide(Side):
    def __init__(self, twins, script):
        self.twins, self.script, self.layers = twins, script, {layer.name: layer for layer, _ in twins.layers}
        self.weights = list(dict.fromkeys(w for layer in self.layers.values() for w in layer.weights.values()))
        self.hypers, self.t = dict(OPTIMIZERS[script.optimizer]), 0
        self.factor, self.maxNorm, self.decayRate = 1.0, math.inf, 0.0
        self.pending = []

    def forward(self, data, train):
        self.twins.train = train
        with torch.set_grad_enabled(train):
            return several(self.twins.function(each(asTensor, data)))

    def addGradients(self, data, target):
        """Returns each head's error, with how much counts in it: its labels if they are classes, else its samples."""
        terms, slopes, preds = [], [], self.forward(data, train=True)
        for (name, _, _), pred, wanted in zip(self.twins.heads, preds, each(asTensor, several(target)), strict=True):
            function, kinks = COSTS[name]
            error, values = function(pred, wanted), [w.value for w in self.weights]
            terms.append((error.item(), wanted.numel() if name in ("CrossEntropy", "SVM") else len(pred)))
            slopes.append(torch.autograd.grad(error, values, retain_graph=True, materialize_grads=True))
            if kinks:
                self.twins.near(kinks(pred, wanted))
        self.pending.append(
            [(dict(zip(self.weights, x, strict=True)), n) for x, (_, n) in zip(slopes, terms, strict=True)]
        )
        return terms

    @torch.no_grad()
    def step(self):
        learning = [w for w in self.weights if w.learnRate and not w.frozen]
        descents = {w: -sumOfMeans([[(x[w], n) for x, n in batch] for batch in self.pending]) for w in learning}
        norm = math.sqrt(sum(g.square().sum() for g in descents.values()))
        rate = self.hypers["learnRate"] * self.factor**self.t
        for w, g in descents.items():
            g = g * (self.maxNorm / norm if norm > self.maxNorm else 1) - self.decayRate * w.value
            w.steps += 1
            w.value += stepOf(self.script.optimizer, self.hypers, rate * w.learnRate, w.value, g, w.state, w.steps)
        self.pending, self.t = [], self.t + 1

    def epoch(self, method, feed, batchsize, accumulate, batches, events):
        errors = []
        for done, batch in enumerate(batches, 1):
            errors.append(self.addGradients(*batch))
            if done % accumulate == 0 or done == len(batches):
                self.step()
            if done in events:
                self.play(events[done])
        self.seen.append(("the mean error of an epoch", sumOfMeans(errors)))

    def stepByHand(self, data, target):
        self.addGradients(data, target)
        self.step()

    def predict(self, data, _):
        self.seen += [("a prediction", x.numpy()) for x in self.forward(data, train=False)]

    def validate(self, data, _):
        self.seen.append(("a validation", sum(x.square().mean().item() / 2 for x in self.forward(data, train=False))))

    def hyper(self, name, value):
        self.hypers[name] = value

    def schedule(self, factor):
        self.factor = factor

    def clip(self, maxNorm):
        self.maxNorm = maxNorm

    def decay(self, rate):
        self.decayRate = rate

    def freeze(self, names, frozen):
        for layer in map(self.layers.get, names):
            for item in (layer, *layer.weights.values()):
                item.frozen = frozen

    def setWeight(self, names, key, values):
        self.layers[names[0]].weights[key].value = asTensor(values).requires_grad_()

    def newVariable(self, names, key, values):
        self.setWeight(names, key, values)
        weight = self.layers[names[0]].weights[key]
        weight.learnRate, weight.steps, weight.state = 1.0, 0, {}

    def variableRate(self, name, key, rate):
        self.layers[name].weights[key].learnRate = rate

    def setStatistics(self, name, values):
        self.layers[name].statistics = {"mean": asTensor(values - 1), "var": asTensor(values)}

    @torch.no_grad()
    def multiply(self, part, factor):
        statistics = [tensor for layer in self.layers.values() for tensor in layer.statistics.values()]
        for tensor in statistics if part == "statistics" else [weight.value for weight in self.weights]:
            tensor *= factor

    def option(self, name, option, value):
        self.layers[name].options[option] = value

    def stored(self):
        yield from ((weight, key) for weight in self.weights for key in ("value", "steps", "state"))
        yield from ((layer, key) for layer in self.layers.values() for key in ("statistics", "batches"))
        yield from ((self, key) for key in ("hypers", "t"))

    def save(self):
        self.saved = copy.deepcopy([getattr(*place) for place in self.stored()])

    def restore(self):
        for place, value in zip(self.stored(), copy.deepcopy(self.saved), strict=True):
            setattr(*place, value)

    def rebuild(self):
        pass

    def arrays(self):
        arrays = {}
        for name, layer in self.layers.items():
            tensors = {key: layer[key] for key in layer.weights} | layer.statistics
            arrays |= {f"{name}.{key}": tensor.detach().numpy().copy() for key, tensor in tensors.items()}
        return arrays
