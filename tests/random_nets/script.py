"""The random script of a run: a list of (method, *arguments), which both sides carry out."""

import numpy as np

from tests.random_nets.update_rules import OPTIMIZERS


class Script:
    """Three calls of one Trainer, with events between the calls, and between their batches by way of the callback."""

    def __init__(self, twins):
        self.twins, self.rng, self.kinds = twins, twins.rng, set()
        rng, layers = self.rng, [layer for layer, _ in twins.layers]
        self.learners = [layer for layer in layers if layer.weights]
        self.tunable, self.norms = [x for x in layers if x.options], [x for x in layers if x.statistics]
        self.optimizer = rng.choice([*OPTIMIZERS, "SGD", "MomentumSGD", "Adam", "AdamW"])
        self.isGlobal, self.fuse = twins.chance(0.3), twins.chance(0.9)
        self.batchsize, self.size, self.frozen, self.hasSaved = rng.randint(5, 9), 0, set(), False
        self.kinds |= {self.optimizer, f"global={self.isGlobal}", f"fuse={self.fuse}"}

        self.events = [self.event("freeze")] if twins.chance(0.3) else []
        self.events += [self.event(rng.choice(["clip", "decay", "schedule"]))] if twins.chance(0.3) else []
        self.events.append(self.epoch(steps=4, quietFor=2))  # A step may be recorded only once it has repeated.
        for _ in range(2):
            self.events += [self.event(betweenCalls=True) for _ in range(rng.choice([0, 1, 1, 2]))]
            if twins.chance(0.2):
                self.batchsize = rng.randint(5, 9)
            if twins.chance(0.4):
                self.size = self.otherSize()
            self.events.append(self.epoch(steps=rng.choice([2, 3]), quietFor=0))

        # With no training between them, these show what eval mode keeps for too long. Doubling undoes halving exactly.
        self.events.append(last := self.event("predict"))
        for part in ["statistics"] * bool(self.norms) + ["weights"]:
            self.events += [("multiply", part, 0.5), last, ("multiply", part, 2.0), last]

    def otherSize(self):
        self.kinds |= {"another size"} if len(self.twins.inSizes) > 1 else set()
        return (self.size + 1) % len(self.twins.inSizes)

    def epoch(self, steps, quietFor):
        rng, twins = self.rng, self.twins
        feed, accumulate = (
            rng.choice(["arrays", "arrays", "device", "batches", "oneBuffer"]),
            rng.choice([1, 1, 1, 2, 3]),
        )
        count = steps * accumulate - rng.randrange(accumulate)  # The last step may have fewer batches.
        shapes = [(self.batchsize, self.size)] * count
        if twins.chance(0.4):
            shapes[-1] = rng.randrange(4 if self.norms else 1, self.batchsize), self.size
            self.kinds.add("short last batch")
        if feed == "batches" and twins.chance(0.7):
            shapes[rng.randrange(count // 2, count)] = rng.randint(4, 9), self.otherSize()

        events, hasCallback = {}, twins.chance(0.75)
        for done in range(max(1, quietFor * accumulate), count) if hasCallback else ():
            if done % accumulate == 0 and twins.chance(0.7):
                events[done] = self.event()
            elif done % accumulate and twins.chance(0.3):  # These have a plain meaning in the middle of a step too.
                events[done] = self.event(rng.choice(["rate", "predict", "validate", "setWeight"]))
        method = "fit" if accumulate > 1 or twins.chance(0.2) else "train"
        self.kinds |= {feed, method, f"accumulate={accumulate}"}
        return "epoch", method, feed, self.batchsize, accumulate, [twins.batch(*x) for x in shapes], events

    def event(self, kind=None, betweenCalls=False):
        rng, twins = self.rng, self.twins
        kinds = [
            "rate",
            "rate",
            "hyper",
            "schedule",
            "predict",
            "validate",
            "freeze",
            "freeze",
            "setWeight",
            "setWeight",
        ]
        kinds += ["variableRate", "newVariable", "clip", "decay", "stepByHand", "restore" if self.hasSaved else "save"]
        kinds += ["unfreeze"] * 5 * bool(self.frozen) + ["restore"] * 4 * self.hasSaved + ["save"] * (not betweenCalls)
        kinds += ["option"] * 2 * bool(self.tunable)
        kinds += ["setStatistics"] * bool(self.settled()) + ["rebuild"] * 3 * betweenCalls
        self.kinds.add(kind := kind or rng.choice(kinds))
        layer = rng.choice(self.learners)
        key = rng.choice(list(layer.weights))
        weight, hyper = layer.weights[key], OPTIMIZERS[self.optimizer]

        match kind:
            case "rate":
                return "hyper", "learnRate", hyper["learnRate"] * rng.choice([0.25, 0.5, 1.5])
            case "hyper":
                name = rng.choice([name for name in hyper if name != "learnRate"] or ["learnRate"])
                return "hyper", name, hyper[name] * (5 if name == "epsilon" else 0.6)
            case "schedule":
                return kind, rng.choice([0.8, 0.9])
            case "predict" | "validate" | "stepByHand":
                size = rng.choice([self.size, rng.randrange(len(twins.inSizes))])
                return kind, *twins.batch(rng.choice([self.batchsize, 11]), size)
            case "freeze":  # One layer, or the start of the net, whose backward pass is then skipped.
                chosen = [layer] if twins.chance(0.5) else self.learners[: rng.randrange(1, len(self.learners))]
                self.frozen.update(names := self.withPartners(chosen))
                return "freeze", names, True
            case "unfreeze":
                chosen = [x for x in self.learners if x.name in self.frozen]
                self.frozen.difference_update(names := self.withPartners(rng.choice([chosen, chosen[:1], chosen[-1:]])))
                return "freeze", names, False
            case "setWeight" | "newVariable":
                values = twins.numbers.normal(key == "scale", weight.spread, weight.value.shape).astype(np.float32)
                names = [x.name for x in self.learners if x.weights.get(key) is weight]
                self.hasSaved &= kind == "setWeight"
                return kind, names, key, values
            case "variableRate":
                return kind, layer.name, key, rng.choice([0.0, 0.0, 0.3, 2.0])
            case "setStatistics":
                layer = rng.choice(self.settled())
                return (
                    kind,
                    layer.name,
                    twins.numbers.uniform(0.5, 1.5, len(layer.statistics["var"])).astype(np.float32),
                )
            case "option":
                name = rng.choice(list((layer := rng.choice(self.tunable)).options))
                value = {"epsilon": 0.3, "minFactor": 0.6, "a": -0.5, "causal": not layer.options.get("causal")}[name]
                return kind, layer.name, name, value
            case "clip":
                return kind, rng.choice([0.05, 0.3, 1.0])
            case "decay":
                return kind, rng.choice([0.02, 0.2])
        self.hasSaved |= kind == "save"
        return (kind,)

    def settled(self):
        """The batch norms whose factor does not depend on how many batches they have seen."""
        return [x for x in self.norms if self.twins.net.getByName(x.name).initFactor <= x.options["minFactor"]]

    def withPartners(self, layers):
        weights = {weight for layer in layers for weight in layer.weights.values()}
        return [layer.name for layer in self.learners if not weights.isdisjoint(layer.weights.values())]

    def __str__(self):
        def brief(x):
            if isinstance(x, dict):
                return "".join(f"\n    after batch {key}: {brief(value)}" for key, value in x.items())
            if isinstance(x, list | tuple):
                return f"({', '.join(map(brief, x))})"
            return "x".join(map(str, x.shape)) if isinstance(x, np.ndarray) else str(x)

        return "\n".join([f"{self.optimizer}, global={self.isGlobal}, fuse={self.fuse}", *map(brief, self.events)])


class Side:
    """Plays `script`. A subclass has a method for each kind of event."""

    def play(self, event):
        getattr(self, event[0])(*event[1:])

    def run(self):
        """Returns what was seen on the way, and the arrays at the end."""
        self.seen = []
        for event in self.script.events:
            self.play(event)
        return self.seen, self.arrays()
