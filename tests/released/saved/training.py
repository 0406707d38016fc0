"""The training that the frozen optimizers and the frozen run were stopped in."""

from puzzle import modules as m
from puzzle.cost import MSE, CrossEntropy
from puzzle.handlers import Trainer
from puzzle.optimizers import AdamW
from tests.released.saved.nets import chain
from tests.released.saved.observing import stateOf

# No value is a default, so an optimizer that is built with none must get them all from its file.
HYPERPARAMETERS = {
    "SGD": {"learnRate": 0.2},
    "MomentumSGD": {"learnRate": 0.1, "momRate": 0.7},
    "NesterovSGD": {"learnRate": 0.1, "momRate": 0.6},
    "Adam": {"alpha": 0.02, "beta1": 0.8, "beta2": 0.95, "epsilon": 1e-3},
    "AdamW": {"alpha": 0.02, "beta1": 0.7, "beta2": 0.9, "epsilon": 1e-3, "weightDecay": 0.3},
    "AdaGrad": {"learnRate": 0.05, "epsilon": 1e-2},
    "AdaDelta": {"rho": 0.8, "epsilon": 1e-3},
    "RMSProp": {"learnRate": 0.02, "factor": 0.8, "epsilon": 1e-2},
    "RMSPropGraves": {"learnRate": 0.01, "alpha": 0.8, "momRate": 0.6, "epsilon": 1e-3},
    "SMORMS3": {"learnRate": 0.03, "epsilon": 1e-5},
}
STEPS = 3  # Before an optimizer is saved, and again after.


def regressor():
    """Its layers are not in the order of their names, which is that of a global state."""
    first, second, head = m.Linear(3, 3, name="z"), m.Linear(3, 3, name="tied"), m.Linear(3, 2, name="head")
    second.setVar("W", first.getVar("W"))
    return chain(first, m.Activation("tanh"), second, m.Activation("tanh"), head)


def takeSteps(net, optimizer, data, target, count):
    for _ in range(count):
        _, grad = MSE()(net(data), target)
        optimizer.zeroGradParams()
        net.backward(grad)
        optimizer.update()


def classifier():
    # A bias before a norm has a gradient that is all rounding, which Adam would turn into whole steps.
    features = m.Conv2D(1, 4, 3, pad=1, useBias=False), m.BatchNorm2D(4), m.Activation("relu"), m.AvgPool2D()
    return chain(*features, m.Flatten(), m.Dropout(0.25), m.Linear(36, 3), name="classifier")


def fit(net, samples, checkpoint, onBatchFinish=None):
    """Returns the history's columns, and the net's state after the last epoch, before the best one replaces it."""
    optimizer, states = AdamW(0.03, epsilon=1e-4, weightDecay=0.1), []
    optimizer.setupOn(net)
    history = Trainer(net, CrossEntropy(), optimizer, onBatchFinish, batchsize=8).fit(
        samples["data"],
        samples["labels"],
        epochs=5,
        validation=(samples["heldData"], samples["heldLabels"]),
        schedule="cosine",
        keepBest=True,
        callbacks=[lambda _: states.append(stateOf(net))],
        checkpoint=checkpoint,
    )
    columns = {name: column for name, column in history.items() if name != "seconds"}
    return columns | {"bestEpoch": history.bestEpoch}, states[-1]
