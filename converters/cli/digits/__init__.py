"""The demo's model, data and training loop. `scripts/train_demo_model.py` writes the files beside this one.

The digits are "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from the UCI Machine Learning
Repository, under CC BY 4.0. They are scaled to [0, 1] and split.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Integer

from converters.formats import read_checkpoint
from converters.loading.models import load_model

FOLDER = Path(__file__).parent
BATCH = 32

Images = Float[ArrayLike, "batch 1 8 8"]
Labels = Integer[ArrayLike, " batch"]


def load_data() -> Mapping[str, np.ndarray]:
    return read_checkpoint(FOLDER / "digits.npz")


def build_model() -> nnx.Module:
    return load_model(FOLDER / "traced.pt")


@nnx.jit
def _logits(model: nnx.Module, images: Images) -> Float[Array, "batch 10"]:
    return model(images)


def predict(model: nnx.Module, images: Images) -> Float[np.ndarray, "batch 10"]:
    return np.asarray(_logits(model, images))


@nnx.jit(donate_argnums=(0, 1))
def _train_step(model: nnx.Module, optimizer: nnx.Optimizer, images: Images, labels: Labels) -> Float[Array, ""]:
    def loss(model: nnx.Module) -> Float[Array, ""]:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def fine_tune(
    model: nnx.Module, images: np.ndarray, labels: np.ndarray, steps: int, rate: float = 1e-2
) -> Iterator[float]:
    """Trains `model` in place, yields each step's loss, and leaves it in evaluation mode."""
    optimizer = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(rate, steps)), wrt=nnx.Param)
    model.train()
    for batch in np.random.default_rng(0).integers(len(images), size=(steps, BATCH)):
        yield float(_train_step(model, optimizer, images[batch], labels[batch].astype(np.int32)))
    model.eval()
