from pathlib import Path

import numpy as np


def loadDigits() -> tuple[np.ndarray, np.ndarray]:
    """The 1,797 UCI handwritten digits that ship with the package (credit and licence: data/NOTICE.md).

    Returns float32 images (1797, 1, 8, 8) from 0 to 1, and int32 labels.
    """
    table = np.loadtxt(Path(__file__).parent / "data" / "digits.csv.gz", np.int32, delimiter=",")
    return table[:, :-1].reshape(-1, 1, 8, 8).astype(np.float32) / 16, table[:, -1].copy()
