"""`puzzle.sklearn.Classifier`, with no arguments, against scikit-learn's `MLPClassifier` on standardised data.

The two take turns on the same splits. A time is that of scaling, fitting and predicting; the median over the seeds.
"""

import argparse
import time
import warnings
from typing import Any

import numpy as np
from sklearn.datasets import load_digits, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.report import printTable
from puzzle.sklearn import Classifier

PAUSE = 0.2  # In seconds. The other side's threads spin for a while after their work.


def compare(name: str, x: Any, y: Any, seeds: int, stopsEarly: bool = False) -> dict[str, str]:
    results: dict[str, list[tuple[float, float]]] = {"puzzle": [], "MLPClassifier": []}
    for seed in range(seeds):
        trainX, heldX, trainY, heldY = train_test_split(x, y, test_size=0.2, stratify=y, random_state=seed)
        peer = make_pipeline(StandardScaler(), MLPClassifier(early_stopping=stopsEarly, random_state=seed))
        sides = [("puzzle", Classifier(random_state=seed)), ("MLPClassifier", peer)]
        for side, model in sides[:: -1 if seed % 2 else 1]:
            time.sleep(PAUSE)
            start = time.perf_counter()
            accuracy = model.fit(trainX, trainY).score(heldX, heldY)
            results[side].append((time.perf_counter() - start, 100 * accuracy))

    row, medians = {"Data": name + ", peer stops early" * stopsEarly, "Seeds": str(seeds)}, []
    for side, runs in results.items():
        seconds, accuracies = np.transpose(runs)
        medians.append(np.median(seconds))
        row |= {f"{side}, s": f"{medians[-1]:.2f}", f"{side}, %": f"{accuracies.mean():.2f} ± {accuracies.std():.2f}"}
    return row | {"Speed-up": f"{medians[1] / medians[0]:.1f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    slow = "on the large set too, leave the peer without early stopping, as it is by default; this takes minutes"
    parser.add_argument("--full", action="store_true", help=slow)
    parser.add_argument("--seeds", type=int, default=2, help="on the large set; the digits get three times as many")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)

    digits = load_digits(return_X_y=True)
    synthetic = make_classification(125_000, 20, n_informative=10, n_classes=3, random_state=0)  # A fifth is held out.
    Classifier(epochs=1).fit(*digits)  # The kernels are compiled at their first use on a machine.
    rows = [
        compare("Digits", digits[0], digits[1], 3 * args.seeds),
        compare("Synthetic, 100,000 rows", synthetic[0], synthetic[1], args.seeds, stopsEarly=not args.full),
    ]
    printTable("Time, and accuracy on held-out rows", rows)


if __name__ == "__main__":
    main()
