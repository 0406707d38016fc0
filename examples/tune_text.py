"""python tune_text.py data.csv [model]: tunes a text model on the columns text and label, and exports it to ONNX."""

import csv
import json
import sys

import numpy as np

import puzzle

with open(sys.argv[1], encoding="utf-8-sig", newline="") as file:
    delimiter = max(",;\t", key=(header := file.readline().lower()).count)
    columns = [name.strip('" \r\n') for name in header.split(delimiter)]
    rows = [x for x in csv.DictReader(file, columns, delimiter=delimiter, skipinitialspace=True) if any(x.values())]
if faulty := [row for row in rows or [{}] if None in row or row.get("text") is None or not row.get("label")]:
    sys.exit(f"Line 1 must name the columns text and label, and each row must have both; got {faulty[0]!r:.200}")
classes, labels = np.unique([row["label"].strip() for row in rows], return_inverse=True)

puzzle.seed(0)
name = sys.argv[2] if sys.argv[2:] else "sentence-transformers/all-MiniLM-L6-v2"
ids = puzzle.models.tokenizer(name)([row["text"] for row in rows], maxLength=128)
net = puzzle.models.pretrained(name, classes=classes)

optimizer = puzzle.optimizers.AdamW(2e-4, weightDecay=0.01)
optimizer.setupOn(net)
trainer = puzzle.handlers.Trainer(net, puzzle.cost.CrossEntropy(), optimizer, batchsize=16)
print(net.labels, trainer.fit(ids, labels, epochs=2, validation=0.25, schedule="cosine"), sep="\n")

puzzle.onnx.export(net, ("n", "t"), "classifier.onnx", metadata={"classes": json.dumps(net.labels)})
