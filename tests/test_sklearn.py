import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator

import puzzle
from benchmarks.nets import chain
from puzzle.backends.cpu.threads import threadCount
from puzzle.containers import Sequential
from puzzle.errors import DivergenceError, PuzzleError
from puzzle.gpuarray import globalRng
from puzzle.modules import BatchNorm2D, Conv2D, Embedder, Flatten, Linear
from puzzle.sklearn import Classifier, Regressor
from tests.helpers import runPython
from tests.test_docs import runPage

IRIS = load_iris()
X, NAMES = IRIS.data, IRIS.target_names[IRIS.target]
QUICK = {"hidden": (16,), "epochs": 10, "random_state": 0}


@pytest.mark.cpuOnly
@pytest.mark.filterwarnings("ignore:.*SCIPY_ARRAY_API")
@pytest.mark.parametrize(
    "estimator",
    [
        Classifier(hidden=(16,), epochs=6, learnRate=0.1),
        Regressor(hidden=(16,), epochs=6, learnRate=0.1),
        pytest.param(Classifier(), marks=pytest.mark.slow),
        pytest.param(Regressor(), marks=pytest.mark.slow),
    ],
)
def test_scikit_learns_own_checks_pass(estimator):
    check_estimator(estimator)


def test_the_page_runs_and_the_defaults_learn():
    page = runPage("docs/sklearn.md")

    assert page["model"].score(page["heldX"], page["heldY"]) > 0.95
    assert page["search"].best_score_ > 0.9


@pytest.mark.slow
@pytest.mark.cpuOnly
def test_the_defaults_are_as_accurate_as_mlp_classifier_on_the_digits():
    from benchmarks.estimators import compare

    row = compare("Digits", *load_digits(return_X_y=True), 5)

    assert float(row["puzzle, %"].split()[0]) >= float(row["MLPClassifier, %"].split()[0])


@pytest.mark.slow
@pytest.mark.cpuOnly
def test_a_search_in_two_processes_takes_text_labels_and_shares_the_cores(monkeypatch):
    for name in ("PUZZLE_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    scoring = {"accuracy": "accuracy", "threads": lambda *_: threadCount()}
    grid = {"net": [None, Linear(4, 3), lambda features, outputs: Linear(features, outputs)]}

    search = GridSearchCV(Classifier(), grid, scoring=scoring, refit="accuracy", cv=2, n_jobs=2, error_score="raise")
    search.fit(X, NAMES)

    assert (search.predict(X) == NAMES).mean() > 0.9
    assert search.cv_results_["mean_test_threads"].max() <= max(joblib.cpu_count() // 2, 1)


@pytest.mark.slow
@pytest.mark.cpuOnly
def test_a_search_in_two_processes_takes_classes_that_a_script_defines():
    """They cannot be imported there, so joblib sends them by value."""
    runPython("""
        import numpy as np
        from sklearn.datasets import load_iris
        from sklearn.model_selection import cross_validate

        import puzzle
        from puzzle.autodiff import Lambda
        from puzzle.autodiff.numpy import arctan, tanh
        from puzzle.containers import Model
        from puzzle.modules import Linear, Module
        from puzzle.ops import Op
        from puzzle.sklearn import Classifier

        class Scaling(Op):
            factor: float

            def forward(self, x):
                return x * self.factor, None

            def backward(self, saved, dy, dx):
                dx.put(dy * self.factor)

        class Scale(Module):
            def forward(self, x):
                return Scaling(2.0)(x)

        class Net(Model):
            def __init__(self, features, outputs):
                super().__init__()
                self.layers = [Linear(features, 8), Scale(), Lambda(tanh), Linear(8, outputs)]

            def forward(self, x):
                for layer in self.layers:
                    x = layer(x) + 0 * arctan(x.sum())
                return x

        x, y = load_iris(return_X_y=True)
        for net in Net, Net(4, 3):
            model = Classifier(net, standardize=True, learnRate=0.02, random_state=0)
            found = cross_validate(model, x, y, cv=2, n_jobs=2, error_score="raise", return_estimator=True)
            assert found["test_score"].min() > 0.9
            assert found["estimator"][0].score(x, y) > 0.9
    """)


@pytest.mark.parametrize("state", [None, 3])
def test_no_global_generator_moves(state):
    def draws(work):
        puzzle.seed(1)
        random.seed(1)
        work()
        return np.random.rand(), random.random(), dict(vars(globalRng))

    assert draws(lambda: Regressor(epochs=1, random_state=state).fit(X, X[:, 0]).predict(X)) == draws(lambda: None)


@pytest.mark.cpuOnly
def test_a_random_state_repeats_a_fit_even_in_threads():
    def fitted(state):
        return Classifier(hidden=8, epochs=2, random_state=state).fit(X, NAMES).predict_proba(X).tobytes()

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(fitted, [0, 0, 0, 1, None, None]))

    assert results[0] == results[1] == results[2]
    assert len(set(results)) == 4


@pytest.mark.parametrize("isBuilt", [False, True])
def test_the_users_net_is_left_as_it_was(isBuilt):
    net = chain(Conv2D(1, 4, 2), BatchNorm2D(4), Flatten(), Linear(4, 3))
    images, before = X.reshape(-1, 1, 2, 2), net.predict(X.reshape(-1, 1, 2, 2))

    model = Classifier((lambda *_: net) if isBuilt else net, epochs=20, learnRate=0.05, random_state=0)

    assert model.fit(images, NAMES).score(images, NAMES) > 0.85
    assert_array_equal(clone(model).fit(images, NAMES).predict_proba(images), model.predict_proba(images))
    assert_array_equal(net.predict(images), before)
    assert net.train


def test_a_net_may_take_indices_and_have_a_predict_of_its_own():
    class Old(Sequential):
        def predict(self):
            raise AssertionError

    net, words = Old().append(Embedder(4, 1, 3)).append(Flatten()), np.arange(3).repeat(4)[:, None]

    assert Classifier(net, epochs=30, learnRate=0.2).fit(words, words[:, 0]).score(words, words[:, 0]) == 1


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-6), (3e8, 1e8), (1.7e9, 10), (0, 1e60)])
def test_features_and_targets_may_have_any_units(offset, scale):
    x, y = offset + scale * X[:, :3], offset + scale * X[:, 3]

    model = Regressor(**QUICK).fit(x, y)

    assert model.score(x, y) > 0.8
    assert_allclose(puzzle.load(model.net_.save()).predict(x)[:, 0], model.predict(x), rtol=1e-5)


def test_the_fitted_net_exports_with_its_scaling(tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), Regressor(**QUICK).fit(X, 100 * X[:, :2])
    puzzle.onnx.export(model.net_, X.shape, tmp_path / "net.onnx")

    session = runtime.InferenceSession(tmp_path / "net.onnx")

    assert_allclose(session.run(None, {session.get_inputs()[0].name: np.float32(X)})[0], model.predict(X), rtol=1e-4)


def test_a_table_may_have_gaps_and_its_model_pickles():
    table = pd.DataFrame(X, columns=list("abcd")).mask(np.random.rand(*X.shape) < 0.05)

    model = pickle.loads(pickle.dumps(Classifier(**QUICK).fit(table, pd.Series(NAMES, dtype="category"))))

    assert model.score(table, NAMES) > 0.75
    with pytest.raises(ValueError, match="same order"):
        model.predict(table[list("dcba")])


def test_columns_of_text_or_times_are_named():
    table = pd.DataFrame(X).add_prefix("x").assign(count=pd.Categorical(IRIS.target), boxed=X[:, 0].astype(object))
    others = {"name": NAMES, "kind": pd.Categorical(NAMES), "day": pd.date_range("2020", periods=len(X))}

    assert Classifier(**QUICK).fit(table, NAMES).score(table, NAMES) > 0.8
    with pytest.raises(PuzzleError, match=r"the columns \['name', 'kind', 'day'\] do not hold numbers"):
        Classifier(**QUICK).fit(table.assign(**others), NAMES)


def test_sparse_rows_give_what_dense_ones_do():
    labels = np.arange(60) % 3
    counts = sparse.csr_array(np.eye(4, dtype=int)[labels] * 1000)

    model = Classifier(**QUICK).fit(counts, labels)

    assert model.score(counts, labels) == 1
    assert_allclose(model.predict_proba(counts), model.predict_proba(counts.toarray()), atol=1e-6)


def test_balanced_weights_even_out_the_classes():
    x, y, options = np.zeros((50, 1)), ["rare"] * 5 + ["usual"] * 45, QUICK | {"epochs": 60, "learnRate": 0.1}

    assert Classifier(**options).fit(x, y).predict_proba(x)[0, 0] < 0.25
    assert Classifier(**options, class_weight="balanced").fit(x, y).predict_proba(x)[0, 0] == pytest.approx(0.5, 0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "Classifier: epochs must be an integer"),
        ({"learnRate": "fast"}, "Classifier: learnRate must be a number"),
        ({"hidden": (8, 0)}, "each of hidden"),
        ({"dropout": 1}, "dropout"),
        ({"standardize": "no"}, "standardize must be"),
        ({"net": (64, 64)}, "net must be a module"),
        ({"net": lambda: None}, r"function of \(features, outputs\)"),
        ({"net": Linear(4, 5)}, r"shape \(1, 3\), got \(1, 5\)"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_the_estimator_unfitted(options, message):
    model = Classifier(**options)

    with pytest.raises(PuzzleError, match=message):
        model.fit(X, NAMES)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_a_failed_fit_leaves_the_earlier_one():
    model = Classifier(**QUICK).fit(X, NAMES)
    before = model.predict(X)

    with pytest.raises(DivergenceError):
        model.set_params(learnRate=1e30).fit(X[:100, :2], IRIS.target[:100])

    assert_array_equal(model.predict(X), before)
