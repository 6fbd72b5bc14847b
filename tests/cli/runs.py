"""Looking into a run's folder, and reaching into a run."""

import json
from pathlib import Path

import minifw
from minifw.cli._learner import Learner


def metrics(folder):
    """Each line, less its timing."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["train_loss"], line["val_loss"]) for line in lines]


def values(obj):
    if isinstance(obj, dict):
        return {key: values(value) for key, value in obj.items()}
    return obj.tolist() if isinstance(obj, minifw.Tensor) else obj


def outcome(folder):
    checkpoint = minifw.load(f"{folder}/checkpoint.safetensors")
    del checkpoint["progress"]
    (best,) = Path(folder).glob("[bm]*.safetensors")
    return values(checkpoint), values(minifw.load(best)), metrics(folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def refusal(result):
    assert result.status == 1
    (sentence,) = result.err.splitlines()
    return sentence


def during_step(monkeypatch, wanted, action):
    take_step = Learner.take_step

    def patched(self, step):
        losses = take_step(self, step)
        if step == wanted:
            action(self)
        return losses

    monkeypatch.setattr(Learner, "take_step", patched)
