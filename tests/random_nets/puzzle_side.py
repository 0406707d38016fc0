"""A script, carried out by puzzle."""

import itertools

import numpy as np

import puzzle
from puzzle import cost as costs
from puzzle import gpuarray, optimizers
from puzzle.handlers import Calculator, Trainer, Validator
from tests.random_nets.lists import each, lone, several
from tests.random_nets.script import Side
from tests.random_nets.update_rules import OPTIMIZERS


class PuzzleSide(Side):
    def __init__(self, twins, script):
        self.twins, self.script = twins, script
        self.hooks, self.factor, self.frozen, self.options, self.rates = {}, None, {}, {}, {}
        self.start(twins.net)

    def start(self, net):
        self.net, self.optimizer = net, getattr(optimizers, self.script.optimizer)()
        for name, value in OPTIMIZERS[self.script.optimizer].items():
            self.hyper(name, value)
        self.optimizer.setupOn(net, useGlobalState=self.script.isGlobal)
        self.cost = self.newCost()
        self.trainer = Trainer(net, self.cost, self.optimizer, fuse=self.script.fuse)
        self.calculator = Calculator(net, batchsize=self.script.batchsize, fuse=self.script.fuse)

    def newCost(self):
        parts = [getattr(costs, name)() for name, _, _ in self.twins.heads]
        return costs.Multi().append(parts[0]).append(parts[1]) if len(parts) > 1 else parts[0]

    def epoch(self, method, feed, batchsize, accumulate, batches, events):
        trainer, done = self.trainer, itertools.count(1)

        def callback(_):
            if event := events.get(next(done)):
                self.play(event)

        def refilled():
            buffers = each(np.empty_like, batches[0])
            for batch in batches:
                views = each(lambda buffer, x: buffer[: len(x)], buffers, batch)
                each(np.copyto, views, batch)
                yield tuple(views)

        if feed in ("arrays", "device"):
            given = each(lambda *parts: np.concatenate(parts), *batches)
            given = each(gpuarray.to_gpu, given) if feed == "device" else given
        else:
            given = [refilled() if feed == "oneBuffer" else iter(batches)]
        trainer.batchsize, trainer.prefetch = batchsize, feed != "oneBuffer"
        trainer.onBatchFinish = callback if events else None
        if method == "fit":
            error = trainer.fit(*given, accumulate=accumulate, random=False, progress=False)["loss"][0]
        else:
            trainer.train(*given, random=False)
            error = np.sum(self.cost.getMeanError())
        self.seen.append(("the mean error of an epoch", error))

    def stepByHand(self, data, target):
        self.net.trainMode()
        _, grad = self.newCost()(self.net(data), target)
        self.optimizer.zeroGradParams()
        self.net.backward(grad)
        self.optimizer.update()

    def predict(self, data, _):
        self.seen += [("a prediction", x) for x in several(self.calculator.calcFromHost(data))]

    def validate(self, data, _):
        """By the mean square of the outputs, which unlike a count of mistakes has no jumps."""
        shapes = several(self.net.dataShapeFrom(each(np.shape, data)))
        cost = costs.Multi().append(costs.MSE()).append(costs.MSE()) if len(shapes) > 1 else costs.MSE()
        validator = Validator(self.net, cost, batchsize=self.script.batchsize)
        self.seen.append(("a validation", np.sum(validator.validate(data, lone([np.zeros(x) for x in shapes])))))

    def hyper(self, name, value):
        setattr(self.optimizer, name, value)

    def schedule(self, factor):
        self.factor, self.optimizer.schedule = factor, lambda step: factor**step

    def clip(self, maxNorm):
        self.hook("ClipGradNorm", "maxNorm", maxNorm)

    def decay(self, rate):
        self.hook("WeightDecay", "rate", rate)

    def hook(self, kind, name, value):
        if kind in self.hooks:
            setattr(self.hooks[kind], name, value)
        else:
            self.hooks[kind] = getattr(optimizers, kind)(value)
            self.optimizer.addHook(self.hooks[kind])

    def freeze(self, names, frozen):
        for name in names:
            self.frozen[name], module = frozen, self.net.getByName(name)
            module.freeze() if frozen else module.unfreeze()

    def setWeight(self, names, key, values):
        self.net.getByName(names[0]).getVar(key).data.set(values)

    def newVariable(self, names, key, values):
        var = puzzle.Variable(values)
        for name in names:
            self.net.getByName(name).setVar(key, var)
            self.rates.pop((name, key), None)

    def variableRate(self, name, key, rate):
        self.rates.pop((name, key), None)  # They are set again in their order.
        self.rates[name, key] = self.net.getByName(name).getVar(key).learnRate = rate

    def setStatistics(self, name, values):
        module = self.net.getByName(name)
        module.mean.set((values - 1).reshape(module.mean.shape))
        module.var.set(values.reshape(module.var.shape))

    def multiply(self, part, factor):
        arrays = [var.data for var in self.net.getVarTable()]
        if part == "statistics":
            arrays = [getattr(self.net.getByName(x.name), key) for x in self.script.norms for key in x.statistics]
        for array in arrays:
            array.set(array.get() * np.float32(factor))

    def option(self, name, option, value):
        self.options[name, option] = value
        setattr(self.net.getByName(name), option, value)

    def save(self):
        self.saved = self.net.save(compress=None), self.optimizer.save()

    def restore(self):
        self.net.load(self.saved[0])
        self.optimizer.load(self.saved[1])
        self.setUnsaved()

    def rebuild(self):
        state = self.optimizer.save()
        self.start(puzzle.load(self.net.save(compress=None)))
        self.optimizer.load(state)
        self.setUnsaved()
        for hook in self.hooks.values():
            self.optimizer.addHook(hook)
        if self.factor:
            self.schedule(self.factor)

    def setUnsaved(self):
        """So that it makes no difference whether a checkpoint holds these. What is right already is not touched."""
        for name, frozen in self.frozen.items():
            if self.net.getByName(name).frozen != frozen:
                self.freeze([name], frozen)
        for (name, option), value in self.options.items():
            if getattr(self.net.getByName(name), option) != value:
                self.option(name, option, value)
        for (name, key), rate in self.rates.items():
            self.net.getByName(name).getVar(key).learnRate = rate

    def arrays(self):
        arrays = {}
        for layer, _ in self.twins.layers:
            module = self.net.getByName(layer.name)
            arrays |= {f"{layer.name}.{key}": module.getVar(key).data.get() for key in layer.weights}
            arrays |= {f"{layer.name}.{key}": getattr(module, key).get().ravel() for key in layer.statistics}
        return arrays
