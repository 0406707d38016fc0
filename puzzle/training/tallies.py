"""An epoch's summaries for the metrics over the whole set."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from puzzle.training.metric import Metric, Summary

Summaries = dict[str, Summary]


class Tallies:
    def __init__(self, metrics: dict[str, Metric]) -> None:
        self.metrics = metrics
        self._kept: dict[str, list[Summary]] = {name: [] for name in metrics}
        self._aside: list[Summaries] | None = None

    def add(self, pred: Any, target: Any) -> None:
        summaries = {name: metric._summaryOfBatch(pred, target) for name, metric in self.metrics.items()}
        (self.absorb if self._aside is None else self._aside.append)(summaries)

    def absorb(self, summaries: Summaries) -> None:
        for name, summary in summaries.items():
            metric, kept = self.metrics[name], self._kept[name]
            kept.append(summary)
            metric._checkAlike(kept[0], summary)
            if not metric._keepsAll:
                kept[:] = [metric._joined(kept)]

    @contextlib.contextmanager
    def setAside(self) -> Iterator[list[Summaries]]:
        """What is added in the block goes into this list instead, for the ranks to share."""
        self._aside = []
        try:
            yield self._aside
        finally:
            self._aside = None

    def read(self) -> Summaries:
        """What `absorb` needs to bring new tallies to this point."""
        for name, kept in self._kept.items():
            if len(kept) > 1:
                kept[:] = [self.metrics[name]._joined(kept)]
        return {name: kept[0] for name, kept in self._kept.items() if kept}

    def row(self, isFinal: bool) -> dict[str, float]:
        """Unless it `isFinal`, without the metrics that would go through the whole set."""
        if not isFinal:
            quick = {name: kept for name, kept in self._kept.items() if kept and not self.metrics[name]._keepsAll}
            return {name: self.metrics[name]._valueOf(kept[0]) for name, kept in quick.items()}
        found = self.read()
        return {name: x._valueOf(found[name]) if name in found else math.nan for name, x in self.metrics.items()}
