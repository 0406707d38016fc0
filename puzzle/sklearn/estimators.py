"""The estimators. Names that scikit-learn looks for, such as `random_state` and `classes_`, are spelt in its way."""

import contextlib
import copy
import inspect
import numbers
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from puzzle.containers import Sequential
from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.nesting import shapesOf
from puzzle.cost import MSE, Cost, CrossEntropy
from puzzle.errors import ModuleError, PuzzleError
from puzzle.handlers import Trainer
from puzzle.modules import Module, Standardize
from puzzle.modules.sandbox import Sandbox
from puzzle.optimizers import AdamW
from puzzle.seeding import seed
from puzzle.sklearn import recipe

Builder = Callable[[int, int], Module]

_fitting = threading.RLock()  # The generators are global, so fits in threads take turns.


def _columnsWithoutNumbers(table: Any) -> list[Any]:
    """Of a pandas table, those of text or times."""
    if not hasattr(table, "select_dtypes"):
        return []
    doubtful = table.select_dtypes(exclude=["number", "bool"]).items()
    return [
        name for name, column in doubtful if not all(isinstance(x, numbers.Number) for x in column.dropna().unique())
    ]


class NetEstimator(BaseEstimator):  # type: ignore[misc]
    """`fit` trains with `AdamW` on a cosine schedule. It leaves the net, scaling included, in `net_`, and its `History`
    in `history_`.

    - `net`: None for a perceptron of GELU layers, with the sizes in `hidden` and `dropout` after each; a module, of
      which a copy is trained; or a function of (features, outputs) that builds one.
    - `epochs`, `batchsize`, `learnRate`, `weightDecay`: None chooses by the number of samples and the kind of net.
    - `standardize`: scale the features, with the mean in place of NaN, and a regressor's targets. None does so unless
      the net is your own.
    - `random_state`: an integer or a `RandomState`; None gives another run each time. No global generator moves.
    - `verbose`: show each epoch's progress.
    """

    def __init__(
        self,
        net: Module | Builder | None = None,
        *,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.1,
        epochs: int | None = None,
        batchsize: int | None = None,
        learnRate: float | None = None,
        weightDecay: float | None = None,
        standardize: bool | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.net, self.hidden, self.dropout = net, hidden, dropout
        self.epochs, self.batchsize, self.learnRate, self.weightDecay = epochs, batchsize, learnRate, weightDecay
        self.standardize, self.random_state, self.verbose = standardize, random_state, verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self._scales()
        tags.input_tags.three_d_array = self.net is not None
        return tags

    def _scales(self) -> bool:
        return self.net is None if self.standardize is None else bool(self.standardize)

    def _validated(self, *arrays: Any, **options: Any) -> Any:
        if self.standardize not in (None, True, False):
            raise PuzzleError(f"{type(self).__name__}: standardize must be None or a bool, got {self.standardize!r}")
        if names := _columnsWithoutNumbers(arrays[0]):
            cure = "encode them first, as scikit-learn's ColumnTransformer and OneHotEncoder do"
            raise PuzzleError(f"{type(self).__name__}: the columns {names!r:.200} do not hold numbers; {cure}")
        finite = "allow-nan" if self._scales() else True
        isOwn = self.net is not None
        return validate_data(self, *arrays, accept_sparse="csr", ensure_all_finite=finite, allow_nd=isOwn, **options)

    @contextlib.contextmanager
    def _inFit(self) -> Iterator[None]:
        """Seed the generators for the block alone. If it fails, an earlier fit still stands."""
        state = np.random.RandomState() if self.random_state is None else check_random_state(self.random_state)
        earlier, number = dict(vars(self)), state.randint(1 << 31)
        with _fitting, Sandbox([]):
            seed(number)
            try:
                yield
            except BaseException:
                self.__dict__ = earlier
                raise

    def _train(self, data: Any, target: np.ndarray, outputs: int, cost: Cost, needsDouble: bool = False) -> None:
        owner, samples = type(self).__name__, len(target)
        rate, decay = recipe.ratesFor(samples, isOwnNet=self.net is not None)
        rate, decay = self._setting("learnRate", realNumber, rate), self._setting("weightDecay", realNumber, decay)
        batchsize = self._setting("batchsize", wholeNumber, recipe.batchsizeFor(samples))
        epochs = self._setting("epochs", wholeNumber, recipe.epochsFor(samples, batchsize))

        net = self._freshNet(data.shape[1], outputs)
        if self._scales():
            scaler = recipe.scalerFor(data)
            calctype = np.float64 if needsDouble or recipe.needsDouble(scaler) else net.calctype
            net = Sequential().append(scaler).append(net)
            net.calcMode(calctype)
        if self._scales() or data.dtype.kind == "f":  # Once, and not in each batch. Integers may be indices.
            data = data.astype(net.calctype, copy=False)
        if (shape := shapesOf(Module.predict(net, data[:1]))) != (1, outputs):
            raise ModuleError(f"{owner}: for one sample, expected the net to give shape (1, {outputs}), got {shape}")

        optimizer = AdamW(rate, weightDecay=decay)
        optimizer.setupOn(net, useGlobalState=True)
        trainer = Trainer(net, cost, optimizer, batchsize=batchsize)
        self.history_ = trainer.fit(data, target, epochs, metrics=[], schedule="cosine", progress=bool(self.verbose))
        self.net_: Any = net

    def _setting(self, name: str, check: Callable[..., Any], default: float) -> Any:
        value = getattr(self, name)
        return default if value is None else check(type(self).__name__, name, value, error=PuzzleError)

    def _freshNet(self, features: int, outputs: int) -> Module:
        owner, net = type(self).__name__, self.net
        if net is None:
            sizes = self.hidden if np.iterable(self.hidden) else [self.hidden]
            hidden = [wholeNumber(owner, "each of hidden", size) for size in sizes]
            return recipe.perceptron(features, hidden, outputs, realNumber(owner, "dropout", self.dropout, below=1))
        wanted = f"{owner}: net must be a module, or a function of (features, outputs) that returns one"
        if callable(net) and not isinstance(net, Module):
            try:
                inspect.signature(net).bind(features, outputs)
            except TypeError as error:
                raise ModuleError(f"{wanted}: {error}") from None
            net = net(features, outputs)
        if not isinstance(net, Module):
            raise ModuleError(f"{wanted}, got {net!r:.80}")
        return copy.deepcopy(net)  # Even a function may give layers that the user still holds.

    def _outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "net_")
        # A net of the user's may have a `predict` that means something else.
        return np.asarray(Module.predict(self.net_, self._validated(X, reset=False), batchsize=256), np.float64)


class Classifier(ClassifierMixin, NetEstimator):  # type: ignore[misc]
    """A scikit-learn classifier for labels of any kind, with the arguments that `NetEstimator` describes.

    The net gives a logit for each of `classes_`. `class_weight` is "balanced", or a dict from labels to weights.
    """

    def __init__(
        self,
        net: Module | Builder | None = None,
        *,
        hidden: Sequence[int] = (128, 128),
        dropout: float = 0.1,
        epochs: int | None = None,
        batchsize: int | None = None,
        learnRate: float | None = None,
        weightDecay: float | None = None,
        standardize: bool | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.net, self.hidden, self.dropout, self.class_weight = net, hidden, dropout, class_weight
        self.epochs, self.batchsize, self.learnRate, self.weightDecay = epochs, batchsize, learnRate, weightDecay
        self.standardize, self.random_state, self.verbose = standardize, random_state, verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Train a fresh net on data (N, features) and labels (N,)."""
        with self._inFit():
            data, y = self._validated(X, y)
            check_classification_targets(y)
            self.classes_, labels = np.unique(y, return_inverse=True)
            if len(self.classes_) < 2:
                raise PuzzleError(f"Classifier: expected at least two classes, got one class, {y[0]}")
            weights = None
            if self.class_weight is not None:
                weights = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
            self._train(data, labels.astype(np.int32), len(self.classes_), CrossEntropy(weights=weights))
        return self

    def predict(self, X: Any) -> Any:
        """The likeliest label of each sample."""
        best = self._outputs(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> Any:
        """Probabilities (N, classes), in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithms of `predict_proba`."""
        return log_softmax(self._outputs(X), axis=1)


class Regressor(RegressorMixin, NetEstimator):  # type: ignore[misc]
    """A scikit-learn regressor by least squares, with the arguments that `NetEstimator` describes."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Train a fresh net on data (N, features) and targets (N,) or (N, outputs)."""
        with self._inFit():
            data, y = self._validated(X, y, multi_output=True, y_numeric=True)
            self._targetShape, target = y.shape[1:], np.asarray(y, np.float64).reshape(len(y), -1)
            if not self._scales():
                self._train(data, target, target.shape[1], MSE())
                return self
            scaler = Standardize.fromData(target)
            target = (target - scaler.mean.get()) / scaler.std.get()
            self._train(data, target, scaler.size, MSE(), recipe.needsDouble(scaler))
            self.net_.append(recipe.inverseOf(scaler, self.net_.calctype)).evalMode()
        return self

    def predict(self, X: Any) -> Any:
        """Values in the targets' own units, of shape (N,) if the targets were."""
        return self._outputs(X).reshape(-1, *self._targetShape)
