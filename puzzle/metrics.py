"""Figures over a whole set, for `Trainer.fit` or to call on arrays."""

from puzzle.training.class_metrics import AUC, F1, Accuracy, IoU, Perplexity, Precision, Recall, TopK
from puzzle.training.metric import Metric
from puzzle.training.value_metrics import MAE, R2, WholeSet

__all__ = [
    "AUC",
    "F1",
    "MAE",
    "R2",
    "Accuracy",
    "IoU",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "TopK",
    "WholeSet",
]
