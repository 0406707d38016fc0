"""What the ranks run: `mpiexec -n N python -m tests.distributed.jobs NAME FOLDER ...`. Each saves what it returns."""

import contextlib
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.backends.cpu.threads import threadCount
from puzzle.containers import Model
from puzzle.cost import MSE, CrossEntropy, Multi
from puzzle.datasets import PaddedSequences, Samples
from puzzle.distributed import mpi, world
from puzzle.errors import DistributedError, DivergenceError, PuzzleError
from puzzle.handlers import Trainer
from puzzle.metrics import R2, WholeSet
from puzzle.optimizers import Adam, ClipGradNorm, MomentumSGD, WeightDecay
from tests.handlers import long_run
from tests.handlers.long_run import data
from tests.handlers.test_streams import inMemoryFile, smallWindows
from tests.helpers import chain, side


def convNet():
    first = [m.Conv2D(2, 5, 3), m.Activation(m.tanh), m.Dropout2D(0.2), m.NoiseInjector(noisetype="gaussian")]
    return chain(*first, m.Flatten(), m.Dropout(0.3), m.Linear(180, 3))


def sequenceNet():
    attention, rnn = m.MultiHeadAttention(16, 2, dropout=0.2), m.RNN(16, 6, layers=2, mode="gru", dropout=0.2)
    return chain(m.Reshape((-1, 8, 16), showWarnings=False), attention, m.SwapAxes(0, 1), rnn, m.Linear(6, 3))


class Siamese(Model):
    def __init__(self):
        super().__init__()
        self.tower = chain(m.Flatten(), m.Linear(64, 5), m.Activation(m.tanh))
        self.heads = [m.Linear(5, 3), m.Linear(5, 3)]
        self.steps = 0

    def forward(self, x):
        self.steps += self.train
        return self.heads[self.steps // 3 % 2](self.tower(x[:, 0]) * self.tower(x[:, 1]))


def trainerOf(make=convNet, cost=CrossEntropy, optimizer=None, batchsize=8, **options):
    puzzle.seed(world().rank)  # Rank 0's weights and generators must win.
    (optimizer := optimizer or MomentumSGD(0.02)).setupOn(net := make(), options.pop("useGlobalState", False))
    return Trainer(net, cost(), optimizer, batchsize=batchsize, comm=world(), **options)


def resultOf(trainer):
    arrays = [var.data for var in trainer.module.getVarTable()]
    arrays += [attr for _, module in trainer.module._walk() for attr in module.attrs.values()]
    arrays += [array for state in trainer.optimizer.states.values() for array in state.values()]
    arrays += [var.grad for var in trainer.module.getVarTable() if var._learns and trainer.lossScale == 1]
    history = [values for name, values in (trainer.history or {}).items() if name != "seconds"]
    figures = [trainer.optimizer.t, *np.ravel([trainer.cost.getError(), trainer.cost.getMeanError()])]
    figures += [trainer.cost.batchsize, trainer.cost.numOfSamples]
    return np.concatenate([*(array.get().ravel() for array in arrays), np.ravel(history), figures])


def agreement(folder):
    """Ways to train, by name. 41 samples leave a last batch of one, and batches of 8 do not divide by 3."""
    (x, y), trainers = data(41), {}

    def add(name, *arguments, **options):
        return trainers.setdefault(name, trainerOf(*arguments, **options))

    add("train").train(x, y)
    add("from host").trainFromHost(x, y, macroBatchSize=17)
    add("fit").fit(x, y, 3, data(17), schedule="cosine", keepBest=folder / "best.hdf", logDir=folder / "log")
    metrics = ["accuracy", "f1", "top2", "auc", "perplexity", WholeSet(lambda scores, _: scores[-1, 0] + len(scores))]
    add("metrics").fit(Samples(list(zip(x, y, strict=True))), epochs=2, validation=0.2, metrics=metrics)
    plain = {"ignore": 0, "withLengths": False}
    padded = PaddedSequences(
        [x[n, 0, : 1 + n % 8] for n in range(41)], [x[n, 1, : 1 + n % 8] for n in range(41)], **plain
    )
    add("padded", lambda: m.Linear(8, 8), MSE).fit(padded, epochs=2, validation=0.2, metrics=[R2(axis=-1), "mae"])
    add("accumulated", batchsize=2).fit(x, y, 2, accumulate=4)
    add("sequences", sequenceNet, batchsize=7).fit(x, y, 2)
    add("model", Siamese, optimizer=MomentumSGD(1e-3)).fit(x, y, 2)
    add("iterable").fit([(x[a:b], y[a:b]) for a, b in [(0, 7), (7, 8), (8, 30)]], epochs=2)
    add("stopped", onBatchFinish=lambda t: t.currBatch == 3 and world().rank == world().size - 1 and t.stop()).fit(x, y)
    for name, scale in [("mixed", 2**8), ("overflowing", 2**20)]:
        add(name, mixedPrecision=True)._precision.restore(np.array([scale, 0, 0]))
        trainers[name].fit(x, y, 2)
    add("norm", lambda: chain(m.Flatten(), m.Linear(128, 3), m.BatchNorm(3)), batchsize=19).fit(x, y, 2)

    add("clipped", optimizer=Adam(1e-3, epsilon=1e-4), useGlobalState=True).optimizer.addHook(ClipGradNorm(0.1))
    trainers["clipped"].module[0].freeze()
    trainers["clipped"].fit(x, y, 2)

    add("decayed", optimizer=Adam(1e-3, epsilon=1e-4)).optimizer.addHook(WeightDecay(0.1))
    trainers["decayed"].module[-1].vars["W"].learnRate = 0.5
    trainers["decayed"].fit(x, y, 2)

    def thawing():
        for first in range(0, 40, 8):
            yield x[first : first + 8], y[first : first + 8]
            trainers["thawed"].module[0].unfreeze()

    add("thawed").module[0].freeze()
    trainers["thawed"].prefetch = False
    trainers["thawed"].train(thawing())

    def follow(var, rate):
        var.data.set(0.9 * var.data.get() + 0.1 * layer.data.get().mean(axis=0))

    layer = add("updater", lambda: chain(m.Flatten(), m.Linear(128, 3), m.Linear(3, 3)), fuse=False).module[1]
    layer.setVar("centre", puzzle.Variable(np.zeros(3, np.float32), updater=follow))
    trainers["updater"].fit(x, y, 2)

    def twoHeads():
        return chain(m.Flatten(), m.Replicate(2), side(m.Linear(128, 3), m.Linear(128, 2)))

    add("two costs", twoHeads, lambda: Multi().append(CrossEntropy()).append(MSE())).fit(x, [y, x[:, :, 0, 0]], 2)
    weights = np.arange(41) % 7 // 3
    add("ignored", cost=lambda: CrossEntropy(ignore=0), batchsize=3).fit(x, [y, weights], 2, accumulate=2)
    uneven = add("uneven costs", twoHeads, lambda: Multi().append(CrossEntropy(ignore=0)).append(0.5 * MSE()))
    uneven.fit(x, [y, [x[:, :, 0, 0], weights]], 2)
    both = add("uneven steps", twoHeads, lambda: Multi([CrossEntropy(ignore=0), MSE() / 2]), batchsize=4)
    both.fit(x, [y, [x[:, :, 0, 0], weights]], 2, accumulate=3)
    tagged = PaddedSequences(
        *zip(*[(x[n, 0, : 1 + n % 8], y[n : n + 1 + n % 8]) for n in range(33)], strict=True), **plain
    )
    tagger = add("ignored with metrics", lambda: m.Linear(8, 3), lambda: CrossEntropy(ignore=0, axis=-1), batchsize=3)
    tagger.fit(tagged, epochs=2, validation=0.4, metrics=metrics, accumulate=2)
    with inMemoryFile() as file, smallWindows(9000, 1500):
        add("on disk").fit(file.create_dataset("x", data=x), y, 2)
    return {name: resultOf(trainer) for name, trainer in trainers.items()} | {"threads": threadCount()}


def readInMidEpoch(folder):
    """What callbacks, checkpoints and handlers of errors find."""
    (x, y), found = data(48), {}
    isLast = world().rank == world().size - 1

    def note(name):
        return lambda trainer: found.update({name: resultOf(trainer)})

    trainerOf(onBatchFinish=note("batch") if isLast else None).train(x, y)
    trainerOf().trainFromHost(x, y, 16, note("macro-batch") if isLast else None)
    (trainer := trainerOf()).train(x[:8], y[:8])
    trainer.handle([x, y])
    note("handle")(trainer)

    spoilt = x.copy()
    spoilt[-1] = np.nan
    with contextlib.suppress(DivergenceError):
        (trainer := trainerOf()).fit(spoilt, y, random=False, checkpoint=folder / "run.hdf", checkpointEvery=2)
    found["error"] = np.concatenate([state["mom"].get().ravel() for state in trainer.optimizer.states.values()])
    with mock.patch("puzzle.core.settings.showWarnings", False):  # The data has been mended since.
        (trainer := trainerOf()).fit(x, y, random=False, checkpoint=folder / "run.hdf")
    note("resumed")(trainer)

    (trainer := trainerOf()).optimizer.schedule = lambda t: 1 / (t != 2 or not isLast)
    with contextlib.suppress(ZeroDivisionError, DistributedError):
        trainer.train(x, y)
    found["schedule's error"] = trainer.module[-1].W.get()

    def failing():
        yield from [(x, y)] * 2
        yield {}["key"] if isLast else (x, y)

    with pytest.raises((KeyError, DistributedError), match="'key'"):
        (trainer := trainerOf()).fit(x, y, callbacks=lambda _: trainerOf().train(failing()))
    puzzle.seed(0)  # The ranks that did not fail had begun another batch.
    trainer.train(x, y)
    note("another trainer's error")(trainer)

    (trainer := trainerOf()).optimizer.schedule = lambda t: bool(trainer.optimizer.save())
    trainer.train(x, y)
    return found


def caught(folder):
    """Each fault arises on one rank, or in the difference between two. The job goes on after all of them."""
    (x, y), isLast, messages = data(16), world().rank == world().size - 1, []

    class Own(Trainer):
        def handleBatch(self, batch, idx, state):
            pass

    spoilt, trainer = x.copy(), trainerOf()
    spoilt[7] = np.nan
    for attempt in (
        lambda: trainerOf(onBatchFinish=lambda _: isLast and {}["key"]).fit(x, y),
        lambda: trainerOf().fit(spoilt, y, random=False),
        lambda: trainerOf().fit(x, y, epochs=0 if isLast else 1),
        lambda: trainerOf().train(x[isLast:], y[isLast:]),
        lambda: trainerOf(batchsize=8 + isLast).train(x, y),
        lambda: trainerOf(lambda: chain(m.Flatten(), m.Linear(128, 3 + isLast))).train(x, y),
        lambda: trainerOf().train([(x, y)] * (1 + isLast)),
        lambda: trainerOf().fit(x, y, checkpoint=folder),
        lambda: Own(trainer.module, trainer.cost, trainer.optimizer, comm=world()).train(x, y),
    ):
        try:
            attempt()
        except (PuzzleError, KeyError) as error:
            messages.append(f"{type(error).__name__}: {error}")
    return messages, world().mean(world().rank), world().broadcast(f"of rank {world().rank}")


def fails(folder, how):
    """The last rank fails in the middle of a run, or while the others are busy with something else."""

    def fail(trainer):
        if trainer.optimizer.t == 3 and world().rank == world().size - 1:
            {"raise": lambda: 1 / 0, "exit": sys.exit, "kill": lambda: os.kill(os.getpid(), signal.SIGKILL)}[how]()

    if how == "unheard":
        mpi.PATIENCE_SECONDS = 0.5
        trainerOf(onBatchFinish=lambda _: time.sleep(100 / (world().size - 1 - world().rank))).fit(*data())
    if how == "early" and os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "0":
        (folder / "missing.npy").read_bytes()
    if how == "outside":
        time.sleep(100 / (world().size - 1 - world().rank))
    if how == "leave" and world().rank:
        return
    trainerOf(onBatchFinish=fail).fit(*data(), 1000)


def scheduledRun(folder, step=None, name=None):
    """With no callback: the schedule counts the steps."""

    def schedule(t):
        if str(t) == step and world().rank:
            os.kill(os.getpid(), getattr(signal, name))
        return 1 / (1 + t)

    trainer = long_run.trainerOf(comm=world())
    trainer.fit(*data(), 3, schedule=schedule, checkpoint=folder / "run.hdf", checkpointEvery=4)
    return long_run.outcomeOf(trainer)


def longRun(folder, *arguments):
    long_run.main(folder / "run.hdf", *arguments, comm=world())


if __name__ == "__main__":
    result = globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
    Path(sys.argv[2], f"{world().rank}.result").write_bytes(pickle.dumps(result))
