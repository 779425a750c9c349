"""Times DistilBERT's forward pass beside PyTorch's, in each way that users call it. It downloads the model."""

import statistics
from typing import Any

import jax
import numpy as np
import torch
import transformers
from flax import nnx
from timing import print_table, race, ratio

import converters

NAME, AUTO_CLASS = "distilbert/distilbert-base-uncased", transformers.AutoModelForSequenceClassification


def predict(model: nnx.Module, ids: np.ndarray) -> jax.Array:
    return model(ids).logits


def compare(source: Any, model: nnx.Module, shape: tuple[int, int]) -> dict[str, str]:
    ids = np.random.default_rng(0).integers(1000, 30000, shape)
    copying, donating, plain = nnx.jit(predict), nnx.jit(predict, donate_argnums=0), jax.jit(predict)
    ways = {
        "`nnx.jit`, donating": lambda: donating(model, ids),
        "`jax.jit`": lambda: plain(model, ids),
        "`nnx.jit`": lambda: copying(model, ids),
        "No `jit`": lambda: predict(model, ids),
    }
    times = race(ways | {"torch": torch.inference_mode()(lambda: source(torch.tensor(ids)).logits)}, rounds=9)
    row = {"Batch": " x ".join(map(str, shape)), "PyTorch, ms": f"{statistics.median(times['torch']):.0f}"}
    return row | {way: f"{ratio(times['torch'], times[way]):.2f}" for way in ways}


def main() -> None:
    source, model = AUTO_CLASS.from_pretrained(NAME), converters.from_pretrained(NAME, auto_class=AUTO_CLASS)
    print_table([compare(source, model, shape) for shape in ((1, 16), (8, 64))])


if __name__ == "__main__":
    main()
