"""Nets as scikit-learn's estimators."""

from puzzle.core.extras import importExtra

importExtra("sklearn", "puzzle.sklearn")

from puzzle.sklearn.estimators import Classifier, Regressor  # noqa: E402

__all__ = ["Classifier", "Regressor"]
