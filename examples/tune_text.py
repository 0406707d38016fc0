"""python tune_text.py data.csv [model]: tunes a text model on the columns text and label, and exports it to ONNX."""

import csv
import json
import sys

import numpy as np

import puzzle

with open(sys.argv[1], encoding="utf-8-sig", newline="") as file:
    lines = file.readlines()
rows = list(csv.DictReader(lines, delimiter=max(",;\t", key=lines[0].count)))
if not rows or not all(row.get("text") is not None and row.get("label") and None not in row for row in rows):
    sys.exit("The file needs a header with the columns text and label, and each row its text and its label.")
classes, labels = np.unique([row["label"].strip() for row in rows], return_inverse=True)

puzzle.seed(0)
name = sys.argv[2] if sys.argv[2:] else "sentence-transformers/all-MiniLM-L6-v2"
ids = puzzle.models.tokenizer(name)([row["text"] for row in rows], maxLength=128)
net = puzzle.models.pretrained(name, classes=classes)

optimizer = puzzle.optimizers.AdamW(2e-4, weightDecay=0.01)
optimizer.setupOn(net)
trainer = puzzle.handlers.Trainer(net, puzzle.cost.CrossEntropy(), optimizer, batchsize=16)
print(trainer.fit(ids, labels, epochs=2, validation=0.25, schedule="cosine"))

puzzle.onnx.export(net, ("n", "t"), "classifier.onnx", metadata={"classes": json.dumps(net.labels)})
