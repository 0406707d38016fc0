import h5py
import numpy as np
import pytest

from puzzle.cost import MSE
from puzzle.handlers import Calculator, Trainer, Validator
from puzzle.optimizers import SGD
from tests.helpers import gain

DATA = np.arange(5.0)[:, None]


def noting(base, events):
    class Noting(base):
        def onMacroBatchStart(self, idx, macroBatchSize, state):
            super().onMacroBatchStart(idx, macroBatchSize, state)
            events.append(("start", idx, macroBatchSize, self.currMacroBatch))

        def handleBatch(self, batch, idx, state):
            events.append(sorted(np.ravel(batch[0] if isinstance(batch, list) else batch).tolist()))
            super().handleBatch(batch, idx, state)

        def onMacroBatchFinish(self, idx, macroBatchSize, state):
            super().onMacroBatchFinish(idx, macroBatchSize, state)
            events.append(("finish", idx, macroBatchSize))

    return Noting


@pytest.mark.parametrize("base", [Calculator, Validator])
def test_a_subclass_hears_of_each_macro_batch_before_the_callback(base):
    events = []
    handler = noting(base, events)(gain(1), *[MSE()] * (base is Validator))
    run = handler.calcFromHost if base is Calculator else lambda *args: handler.validateFromHost(DATA, *args)
    run(DATA, 3, lambda _: events.append("callback"))

    assert events == [
        *[("start", 0, 3, 1), [0, 1, 2], ("finish", 0, 3), "callback"],
        *[("start", 1, 3, 2), [3, 4], ("finish", 1, 3), "callback"],
    ]


def test_the_index_of_a_shuffled_macro_batch_is_its_place_in_the_data(tmp_path):
    events, optimizer = [], SGD()
    optimizer.setupOn(net := gain(1))
    with h5py.File(tmp_path / "data.hdf", "w") as file:
        noting(Trainer, events)(net, MSE(), optimizer).trainFromHost(file.create_dataset("x", data=DATA), DATA, 1)

    places = [start[1] for start in events[::3]]
    assert events[1::3] == [[place] for place in places]
    assert sorted(places) == [0, 1, 2, 3, 4] != places


def test_a_callback_that_is_assigned_under_such_a_name_is_told(caplog):
    Calculator(gain(1)).onMacroBatchFinish = print

    assert "changes nothing" in caplog.text
