"""The frozen files must have every class of the frozen listing that a file can hold."""

import puzzle
from tests.released import FROZEN
from tests.released.saved.nets import NETS, UsersGain, UsersWrapper, modulesIn
from tests.released.saved.training import HYPERPARAMETERS
from tests.released.surface.listing import readListing
from tests.released.surface.members import resolve


def releasedSubclassesOf(base):
    """Those of puzzle.compat are left out: they are bases, or add nothing to a file."""
    items = readListing(FROZEN / "surface.txt")
    return {resolve(x.path) for x in items if (x.kind, x.detail) == ("base", base) and x.path.startswith("puzzle")}


def test_the_frozen_nets_have_every_module_class():
    found = {type(module) for name in NETS for module in modulesIn(puzzle.load(FROZEN / f"nets/{name}.hdf"))}

    # Module and Container run only as bases, so a user's subclass stands for each.
    wanted = releasedSubclassesOf("puzzle.modules:Module") - {puzzle.containers.Container}
    assert found == wanted | {UsersGain, UsersWrapper}


def test_the_frozen_states_are_of_every_optimizer():
    assert set(HYPERPARAMETERS) == {cls.__name__ for cls in releasedSubclassesOf("puzzle.optimizers:Optimizer")}
