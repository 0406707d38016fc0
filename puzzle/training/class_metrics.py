"""Metrics of classifiers. Each follows scikit-learn's definition."""

from enum import StrEnum
from typing import Any

import numpy as np

from puzzle.core.arguments import oneOf, wholeNumber
from puzzle.errors import HandlerError
from puzzle.training.metric import Cases, Metric, Summary, weighedSum

MOST_CLASSES = 1 << 24  # Among predictions that are class numbers. A stray value is the likelier cause of more.


class Average(StrEnum):
    auto = "auto"
    macro = "macro"
    micro = "micro"
    weighted = "weighted"


class ClassMetric(Metric):
    _takesAnswers = False  # Integers may stand in for scores, as the predicted classes.

    def _casesOf(self, pred: np.ndarray, target: np.ndarray, given: Any) -> Cases:
        """The labels are integers if each row has one class, and else booleans. Answers are one column of integers."""
        if self._takesAnswers and pred.dtype.kind in "iu" and pred.squeeze().shape == target.squeeze().shape:
            weights = self._weightsFor(target, given).ravel()
            answers, labels, weights = super()._casesOf(pred.ravel(), target.ravel(), weights)
            answers, labels, weights = (array[weights > 0] for array in (answers, labels, weights))
            return Cases(self._classes(answers, MOST_CLASSES)[:, None], self._classes(labels, MOST_CLASSES), weights)

        scores, labels, weights = super()._casesOf(pred, target, given)
        if scores.dtype.kind == "b":
            scores = np.where(scores, np.float32(np.inf), np.float32(-np.inf))
        if labels.ndim == 1:
            return Cases(scores, self._classes(labels, scores.shape[1]), weights)
        if self._hasOneHotLabels:
            counts = weights[:, 0] > 0
            return Cases(scores[counts], labels[counts].argmax(axis=1), weights[counts, 0])
        if (strays := labels[~(abs(labels) <= 1) & (weights > 0)]).size:
            fault = f"with a score for each label, expected labels of 0 and 1, got {strays[0]}"
            raise HandlerError(f"{self}: {fault}" + "; give predicted classes as integers" * self._takesAnswers)
        return Cases(scores, labels > 0.5, weights)

    def _classes(self, labels: np.ndarray, count: int) -> np.ndarray:
        if (strays := labels[~((labels >= 0) & (labels < np.float64(count)) & (labels == np.floor(labels)))]).size:
            raise HandlerError(f"{self}: expected classes from 0 to {count - 1}, got {strays[0]}; or give it as ignore")
        return labels.astype(np.intp)

    def _answers(self, cases: Cases) -> np.ndarray:
        """In the form of the labels."""
        if cases.labels.ndim == 2:
            return cases.scores > (0.5 if self.logits is False else 0)
        return cases.scores[:, 0] if cases.scores.shape[1] == 1 else cases.scores.argmax(axis=1)

    def _dependsOnScale(self, cases: Cases) -> bool:
        return cases.labels.ndim == 2

    def _logProbabilities(self, scores: np.ndarray) -> Any:
        """Of each class, in float64."""
        if self.logits is False:
            return np.log(scores.astype(np.float64))
        shifted = scores.astype(np.float64) - scores.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


class Accuracy(ClassMetric):
    """The share of labels that are predicted. A NaN among the scores counts as a mistake.

    Of several labels for one sample each counts alone, unless `subset` asks for all to be right, as scikit-learn does.
    Integer predictions of the labels' shape are the predicted classes. The other options are `Metric`'s.
    """

    _takesAnswers = True

    def __init__(self, *, subset: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.subset = subset

    def _summarise(self, cases: Cases) -> Summary:
        isMissing, weights = np.isnan(cases.scores), cases.weights
        isRight = (self._answers(cases) == cases.labels) & ~(isMissing if weights.ndim == 2 else isMissing.any(axis=1))
        if self.subset and weights.ndim == 2:
            isRight, weights = (isRight | (weights == 0)).all(axis=1), weights.max(axis=1)
        return weighedSum(isRight, weights)

    def _valueOf(self, summary: Summary) -> float:
        return super()._valueOf([summary[0] * [1, 0, 1], *summary[1:]])


class TopK(ClassMetric):
    """The share of labels that are among the `k` highest scores. The other options are `Metric`'s."""

    def __init__(self, k: int = 5, **options: Any) -> None:
        super().__init__(**options)
        self.k = wholeNumber(self, "k", k, error=HandlerError)

    @property
    def name(self) -> str:
        return f"top{self.k}"

    def _summarise(self, cases: Cases) -> Summary:
        scores, labels = cases.scores, cases.labels[:, None]
        if cases.labels.ndim == 2:
            raise HandlerError(f"{self}: expected scores for several classes, and one class as each label")
        own = np.take_along_axis(scores, labels, axis=1)
        isAhead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) > labels))
        return weighedSum(isAhead.sum(axis=1) < self.k, cases.weights)


class Perplexity(ClassMetric):
    """exp of the mean of -log p(label), with p from a softmax, or a sigmoid for yes and no. Options: `Metric`'s."""

    higherIsBetter = False

    def _dependsOnScale(self, cases: Cases) -> bool:
        return True

    def _summarise(self, cases: Cases) -> Summary:
        scores, labels, weights = cases
        if labels.ndim == 1:
            losses = -self._logProbabilities(scores)[np.arange(len(labels)), labels]
        elif self.logits is False:
            losses = -np.log(np.where(labels, scores, 1 - scores.astype(np.float64)))
        else:
            losses = np.logaddexp(0, np.where(labels, -1.0, 1.0) * scores)
        return weighedSum(losses, weights)

    def _finish(self, *figures: np.ndarray) -> Any:
        return np.exp(super()._finish(*figures))


class Averaged(ClassMetric):
    """A figure for each class, made into one. The other options are `Metric`'s.

    | `average` | Gives |
    |---|---|
    | "auto" | That of class 1 if there are only two, and else "macro" |
    | "macro" | The mean over the classes that are in the labels or the predictions; or over all columns of yes and no |
    | "weighted" | The mean by how often each class is the label |
    | "micro" | The figure of all classes' decisions together |

    A ratio of 0 to 0 is 0. Except for `AUC`, integer predictions of the labels' shape are the predicted classes, and
    boolean ones are yes and no.
    """

    def __init__(self, average: str = "auto", **options: Any) -> None:
        super().__init__(**options)
        self.average = oneOf(self, "average", average, Average, HandlerError)


class Counted(Averaged):
    """Made of each class's hits, and how often it is the answer and the label."""

    _takesAnswers = True

    def _summarise(self, cases: Cases) -> Summary:
        """A fourth row is above 0 for columns of yes and no, which count even if they are never used."""
        answers, (scores, labels, weights) = self._answers(cases), cases
        if labels.ndim == 2 and scores.shape[1] > 1:
            return [np.stack([(x * weights).sum(axis=0) for x in (answers & labels, answers, labels, 1)])]
        answers, labels, weights = answers.ravel(), labels.ravel(), weights.ravel()
        classes = max(2, scores.shape[1], int(answers.max(initial=0)) + 1, int(labels.max(initial=0)) + 1)
        tallies = (labels, weights * (answers == labels)), (answers, weights), (labels, weights), (labels, 0 * weights)
        return [np.stack([np.bincount(x, by, classes) for x, by in tallies]).astype(np.float64)]

    def _finish(self, *figures: np.ndarray) -> Any:
        counts = figures[0]
        if self.average == Average.micro:
            counts = counts.sum(axis=1, keepdims=True)
        elif self.average == Average.auto and counts.shape[1] == 2 and not counts[3].any():
            counts = counts[:, 1:]
        hits, answered, labelled, _ = counts
        shares = labelled if self.average == Average.weighted else counts.any(axis=0)
        return (np.nan_to_num(self._ratio(hits, answered, labelled)) * shares).sum() / (shares.sum() or 1)

    def _ratio(self, hits: np.ndarray, answered: np.ndarray, labelled: np.ndarray) -> Any:
        raise NotImplementedError


class Precision(Counted):
    """TP / (TP + FP): the share of a class's predictions that are right. It is `Averaged`."""

    def _ratio(self, hits: np.ndarray, answered: np.ndarray, labelled: np.ndarray) -> Any:
        return hits / answered


class Recall(Counted):
    """TP / (TP + FN): the share of a class's labels that are found. It is `Averaged`."""

    def _ratio(self, hits: np.ndarray, answered: np.ndarray, labelled: np.ndarray) -> Any:
        return hits / labelled


class F1(Counted):
    """2 TP / (2 TP + FP + FN): the harmonic mean of precision and recall. It is `Averaged`."""

    def _ratio(self, hits: np.ndarray, answered: np.ndarray, labelled: np.ndarray) -> Any:
        return 2 * hits / (answered + labelled)


class IoU(Counted):
    """TP / (TP + FP + FN): intersection over union, or the Jaccard index. It is `Averaged`."""

    def _ratio(self, hits: np.ndarray, answered: np.ndarray, labelled: np.ndarray) -> Any:
        return hits / (answered + labelled - hits)


class AUC(Averaged):
    """The area under the ROC curve: the chance that a yes scores above a no, with a tie as half. It is `Averaged`.

    Each of several classes is set against the rest by its probability. One that has only yes or only no is left out.
    `fit` keeps all of an epoch's scores for it.
    """

    _keepsAll = True

    def _dependsOnScale(self, cases: Cases) -> bool:
        return cases.labels.ndim == 1

    def _summarise(self, cases: Cases) -> Summary:
        return [array.copy() for array in cases]

    def _finish(self, *figures: np.ndarray) -> Any:
        scores, labels, weights = figures
        if labels.ndim == 1:
            scores = self._logProbabilities(scores)
            labels, weights = labels[:, None] == np.arange(scores.shape[1]), weights[:, None].repeat(scores.shape[1], 1)
            if self.average == Average.auto and scores.shape[1] == 2:
                return _area(scores[:, 1], labels[:, 1], weights[:, 1])
        if self.average == Average.micro:
            return _area(scores.ravel(), labels.ravel(), weights.ravel())
        areas = np.array(list(map(_area, scores.T, labels.T, weights.T)))
        shares = ((labels * weights).sum(axis=0) if self.average == Average.weighted else 1) * ~np.isnan(areas)
        return np.nansum(areas * shares) / shares.sum()


def _area(scores: np.ndarray, isYes: np.ndarray, weights: np.ndarray) -> float:
    _, ranks = np.unique(scores, return_inverse=True)
    yes, no = np.bincount(ranks, weights * isYes), np.bincount(ranks, weights * (isYes == 0))
    return float((yes * (no.cumsum() - no / 2)).sum() / (yes.sum() * no.sum()))
