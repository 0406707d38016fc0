"""Tags each word of a sentence with its capital and the mark after it, and so restores both to bare text."""

import argparse
import re
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import puzzle
from puzzle.containers import Model
from puzzle.cost import CrossEntropy
from puzzle.datasets import PaddedSequences
from puzzle.handlers import Trainer
from puzzle.modules import RNN, Dropout, Embedder, Linear
from puzzle.optimizers import Adam

MARKS = ["", ",", ";", ".", "?", "!"]  # A word's tag is twice the place of its mark, plus one for a capital.
WORD = r"(\w+(?:[-.'\u2019]\w+)*)[^\w\s,;.?!]*([,;.?!]?)"


class Tagger(Model):
    def __init__(self, words: int, hidden: int) -> None:
        super().__init__()
        self.embedder = Embedder(words, None, 64)
        self.rnn = RNN(64, hidden, mode="lstm", direction="bi", getSequences=True, batchFirst=True, useLengths=True)
        self.dropout, self.head = Dropout(0.5), Linear(2 * hidden, 2 * len(MARKS))

    def forward(self, tokens: Any, lengths: Any) -> Any:
        return self.head(self.dropout(self.rnn([self.dropout(self.embedder(tokens)), lengths])))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path, nargs="?", help="UTF-8 prose; by default, the reference that comes with Python")
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--hidden", type=int, default=96)
args = parser.parse_args()

text = args.file.read_text("utf-8", "replace") if args.file else "\n\n".join(topics.values())
parts = (re.findall(WORD, part) for part in re.split(r"(?<=[.?!])\s|\n\n", text))
sentences = list(dict.fromkeys(tuple(part) for part in parts if 3 < len(part) < 60 and part[-1][1]))  # No repeats.
if (cut := len(sentences) * 9 // 10) < 50:
    parser.error(f"{args.file} has only {len(sentences)} different sentences")
counts = Counter(word.lower() for sentence in sentences[:cut] for word, _ in sentence)
codes = {word: code for code, word in enumerate((word for word in counts if counts[word] > 1), 1)}  # Rare ones get 0.
tokens = [[codes.get(word.lower(), 0) for word, _ in sentence] for sentence in sentences]
tags = [[2 * MARKS.index(mark) + word[0].isupper() for word, mark in sentence] for sentence in sentences]
train, held = PaddedSequences(tokens[:cut], tags[:cut]), PaddedSequences(tokens[cut:], tags[cut:])

puzzle.seed(0)
net, optimizer = Tagger(len(codes) + 1, args.hidden), Adam(0.01)
optimizer.setupOn(net)
trainer = Trainer(net, CrossEntropy(ignore=-100, axis=-1), optimizer, batchsize=32)
print(trainer.fit(train, epochs=args.epochs, validation=held, patience=4, keepBest=True))

for sentence, scores in zip(sentences[cut : cut + 5], net.predict(held), strict=False):
    tagged = zip(sentence, scores.argmax(axis=1), strict=False)
    print(*((word.capitalize() if tag % 2 else word.lower()) + MARKS[tag // 2] for (word, _), tag in tagged))
