"""What `aurora` holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from puzzle.autodiff import symbolic
from puzzle.autodiff.symbolic import Executor, Node, Parameter, gpu_op, gradients, ndarray
from puzzle.autodiff.symbolic.nodes import upstream
from puzzle.compat.on_demand import Parts
from puzzle.compat.part import membersOf


class Base:
    """The base of an optimizer of your own. `executor.run(feed)` gives the cost, and then each parameter's gradient."""

    def __init__(self, cost: Node, params: Sequence[Parameter], lr: float = 0.1, use_gpu: bool = False) -> None:
        self.cost, self.lr, self.use_gpu = cost, lr, use_gpu
        self.params = self._copy_to_gpu(params) if use_gpu else params
        self.executor = Executor([cost, *gradients(cost, self.params)], use_gpu)

    def step(self, feed_dict: Mapping[Node, Any]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define step")

    @staticmethod
    def _copy_to_gpu(params: Iterable[Parameter]) -> list[Parameter]:
        moved, context = list(params), ndarray.gpu(0)
        for param in moved:
            param.const = ndarray.array(param.const, context)
        return moved


def find_topo_sort(node_list: Iterable[Node]) -> list[Node]:
    """These nodes and all that they depend on, once each, inputs first."""
    return upstream(list(node_list))


PARTS: Parts = {
    "aurora": {},
    "aurora.autodiff": membersOf(symbolic),
    "aurora.autodiff.utils": {"find_topo_sort": find_topo_sort},
    "aurora.ndarray": {},
    "aurora.ndarray.gpu_op": gpu_op,
    "aurora.ndarray.ndarray": ndarray,
    "aurora.nn": symbolic.nn,
    "aurora.optim": membersOf(symbolic, "SGD Adam"),
    "aurora.optim.base": {"Base": Base},
}
