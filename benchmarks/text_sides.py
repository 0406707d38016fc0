"""One side of `benchmarks.text`, as a process. Both start from ids, so the tokenizer is not timed."""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.worker import Memory, serve

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
FORTUNES, TOPICS = "/usr/share/games/fortunes", ("food", "law", "linux", "sports", "startrek")
TRAINED_ON, HELD_OUT = 700, 250
LONGEST, BATCH, EMBEDDING_BATCH, RATE, NEW_TOKENS = 128, 16, 32, 1e-4, 64
PROMPT = "<|im_start|>user\nTell me a long story about a lighthouse.<|im_end|>\n<|im_start|>assistant\n"
CASES = {
    "tune": f"An epoch over {TRAINED_ON} texts",
    "embed": f"Embedding {TRAINED_ON + HELD_OUT} texts",
    "generate": f"Generating {NEW_TOKENS} tokens",
}


def fortunes(folder: str = FORTUNES) -> tuple[list[str], np.ndarray]:
    """Texts and their topics, in a fixed random order."""
    found = [
        (text.strip(), label)
        for label, topic in enumerate(TOPICS)
        for text in Path(folder, topic).read_text("utf-8", "replace").split("\n%\n")
        if text.strip(" \n%")
    ]
    chosen = [found[n] for n in np.random.default_rng(0).permutation(len(found))[: TRAINED_ON + HELD_OUT]]
    return [text for text, _ in chosen], np.array([label for _, label in chosen])


class Ours:
    def __init__(self) -> None:
        self.puzzle, _ = map(importlib.import_module, ("puzzle", "puzzle.models"))
        self.puzzle.seed(0)

    def idsOf(self, name: str, texts: list[str]) -> Any:
        return self.puzzle.models.tokenizer(name)(texts, maxLength=LONGEST)

    def load(self, name: str) -> int:
        return int(self.puzzle.models.pretrained(name).paramSize())

    def tuner(self) -> tuple[Callable[..., object], Callable[..., Any]]:
        net = self.puzzle.models.pretrained(ENCODER, classes=len(TOPICS))
        optimizer = self.puzzle.optimizers.AdamW(RATE, weightDecay=0.01)
        optimizer.setupOn(net)
        trainer = self.puzzle.handlers.Trainer(net, self.puzzle.cost.CrossEntropy(), optimizer, batchsize=BATCH)
        return trainer.trainFromHost, lambda ids: net.predict(ids, batchsize=EMBEDDING_BATCH)

    def embedder(self) -> Callable[..., Any]:
        net = self.puzzle.models.pretrained(ENCODER)
        return lambda ids: net.predict(ids, batchsize=EMBEDDING_BATCH)

    def generator(self) -> Callable[..., Any]:
        net = self.puzzle.models.pretrained(DECODER)
        return lambda ids: self.puzzle.models.generate(net, ids, NEW_TOKENS, stopIds=[])


class Theirs:
    def __init__(self) -> None:
        self.torch, self.library = map(importlib.import_module, ("torch", "transformers"))
        self.library.logging.set_verbosity_error()
        self.library.logging.disable_progress_bar()
        self.classes = {ENCODER: self.library.BertModel, DECODER: self.library.LlamaForCausalLM}
        self.torch.manual_seed(0)
        np.random.seed(0)

    def idsOf(self, name: str, texts: list[str]) -> Any:
        rows = self.library.AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=LONGEST).input_ids
        return np.array([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows])

    def load(self, name: str) -> int:
        weights = list(self._model(name).parameters())
        for tensor in weights:
            tensor.sum()  # It may have only mapped the file.
        return sum(tensor.nbytes for tensor in weights)

    def tuner(self) -> tuple[Callable[..., object], Callable[..., Any]]:
        model = self.library.BertForSequenceClassification.from_pretrained(ENCODER, num_labels=len(TOPICS))
        optimizer = self.torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.01, fused=True)

        def epoch(ids: np.ndarray, labels: np.ndarray) -> None:
            model.train()
            for rows in np.split(np.random.permutation(len(ids)), range(BATCH, len(ids), BATCH)):
                optimizer.zero_grad()
                model(**self._inputs(ids[rows]), labels=self.torch.tensor(labels[rows])).loss.backward()
                optimizer.step()

        return epoch, lambda ids: self._byLength(lambda inputs: model.eval()(**inputs).logits, ids)

    def embedder(self) -> Callable[..., Any]:
        model = self._model(ENCODER)

        def embed(inputs: dict[str, Any]) -> Any:
            sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][:, :, None]).sum(1)
            return self.torch.nn.functional.normalize(sums)

        return lambda ids: self._byLength(embed, ids)

    def generator(self) -> Callable[..., Any]:
        model = self._model(DECODER)
        model.generation_config.eos_token_id = None
        return lambda ids: model.generate(**self._inputs(ids), max_new_tokens=NEW_TOKENS)[:, ids.shape[1] :].numpy()

    def _model(self, name: str) -> Any:
        return self.classes[name].from_pretrained(name, dtype=self.torch.float32)

    def _inputs(self, ids: np.ndarray) -> dict[str, Any]:
        """Padded only to the longest of these."""
        cut = self.torch.tensor(ids[:, : (ids >= 0).sum(axis=1).max()])
        return {"input_ids": cut.clamp(min=0), "attention_mask": (cut >= 0).long()}

    def _byLength(self, run: Callable[..., Any], ids: np.ndarray) -> np.ndarray:
        order = np.argsort(-(ids >= 0).sum(axis=1))
        with self.torch.inference_mode():
            batches = np.split(order, range(EMBEDDING_BATCH, len(ids), EMBEDDING_BATCH))
            outputs: np.ndarray = np.concatenate([run(self._inputs(ids[rows])).numpy() for rows in batches])
        return outputs[np.argsort(order)]


SIDES: dict[str, type[Ours | Theirs]] = {"puzzle": Ours, "transformers": Theirs}


def tune(side: Ours | Theirs, folder: str) -> None:
    texts, labels = fortunes(folder)
    ids, (epoch, predict) = side.idsOf(ENCODER, texts), side.tuner()
    train, held = slice(TRAINED_ON), slice(TRAINED_ON, None)
    accuracies: list[float] = []

    def accuracy() -> float:
        """Only after the first two epochs, as later ones are timed."""
        if len(accuracies) < 2:
            accuracies.append(float(np.mean(predict(ids[held]).argmax(axis=1) == labels[held])))
        return accuracies[-1]

    serve(lambda: epoch(ids[train], labels[train]), accuracy, Memory(), "tune", checkedSteps=2)


def infer(run: Callable[..., Any], ids: np.ndarray, case: str) -> None:
    last: dict[str, Any] = {}
    serve(lambda: last.update(output=run(ids)), lambda: float(last["output"].sum()), Memory(), case, checkedSteps=1)


def main(name: str, case: str, argument: str) -> None:
    side = SIDES[name]()
    if case == "load":
        importlib.import_module("huggingface_hub").hf_hub_download(argument, "model.safetensors")
        before = Memory().peakBytes()
        print(json.dumps({"weights": side.load(argument), "growth": Memory().peakBytes() - before}))
    elif case == "tune":
        tune(side, argument)
    elif case == "embed":
        infer(side.embedder(), side.idsOf(ENCODER, fortunes(argument)[0]), case)
    else:
        infer(side.generator(), side.idsOf(DECODER, [PROMPT]), case)


if __name__ == "__main__":
    main(*sys.argv[1:])
