"""Tunes timm's ResNet-18 on Fashion-MNIST pictures in class folders, and checks its export in ONNX Runtime."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

import puzzle
from benchmarks.report import printTable
from puzzle.cost import CrossEntropy
from puzzle.datasets import ImageFolder, MnistLoader
from puzzle.handlers import Calculator, Trainer
from puzzle.optimizers import Adam

SIZE, EPOCHS, TRAINED_ON, TESTED_ON = 96, 5, 2000, 1000


def writeFolder(root: Path, images: np.ndarray, labels: np.ndarray) -> Path:
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(255 * image[0]).astype(np.uint8)).save(root / str(label) / f"{number}.png")
    return root


def tune(trainFolder: Path, testFolder: Path, output: Path) -> dict[str, str]:
    """The test pictures are seen once, at the end, and so choose nothing."""
    puzzle.seed(0)
    start = time.perf_counter()
    train, test = ImageFolder(trainFolder, SIZE, flip=True), ImageFolder(testFolder, SIZE)
    net, optimizer = puzzle.models.pretrained("timm/resnet18.a1_in1k", classes=len(train.classes)), Adam(1e-3)
    optimizer.setupOn(net)
    Trainer(net, CrossEntropy(), optimizer, batchsize=32).fit(train, epochs=EPOCHS, schedule="cosine")
    scores = Calculator(net).calcFromHost(test)
    seconds = time.perf_counter() - start

    puzzle.onnx.export(net, (None, 3, SIZE, SIZE), output)
    session = onnxruntime.InferenceSession(output)
    feeds = ({session.get_inputs()[0].name: test[first : first + 100]} for first in range(0, len(test), 100))
    theirs = np.concatenate([session.run(None, feed)[0] for feed in feeds])
    return {
        "Test accuracy": f"{(scores.argmax(axis=1) == test.labels).mean():.1%}",
        "Seconds": f"{seconds:.0f}",
        "Same class in ONNX Runtime": f"{(scores.argmax(axis=1) == theirs.argmax(axis=1)).sum()} of {len(test)}",
        "Largest difference of scores": f"{abs(scores - theirs).max():.1e}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("folder", nargs="?", default="/usr/share/datasets/fashion-mnist", help="of the four IDX files")
    images, labels = MnistLoader().load(parser.parse_args().folder)
    parts = {"train": slice(TRAINED_ON), "test": slice(-TESTED_ON, None)}
    with tempfile.TemporaryDirectory() as folder:
        train, test = (writeFolder(Path(folder, name), images[rows], labels[rows]) for name, rows in parts.items())
        row = tune(train, test, Path(folder, "tuned.onnx"))
    printTable(f"{EPOCHS} epochs over {TRAINED_ON} pictures at {SIZE}x{SIZE}", [row])


if __name__ == "__main__":
    main()
