"""Times a step of the demo's model with AdamW, under `nnx.jit` and as docs/performance.md recommends."""

import statistics

import jax
import numpy as np
import optax
from flax import nnx
from timing import race

from converters.cli import digits

IMAGES = np.random.default_rng(0).random((32, 1, 8, 8), np.float32)


def fresh() -> tuple[nnx.Module, nnx.Optimizer]:
    model = digits.build_model()
    model.train()
    return model, nnx.Optimizer(model, optax.adamw(1e-4), wrt=nnx.Param)


def train(model: nnx.Module, optimizer: nnx.Optimizer, images: np.ndarray) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: (model(images) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    objects, usual, (graph, state) = fresh(), nnx.jit(train), nnx.split(fresh())

    @jax.jit(donate_argnums=0)
    def step(state: nnx.State, images: np.ndarray) -> tuple[nnx.State, jax.Array]:
        loss = train(*(merged := nnx.merge(graph, state)), images)
        return nnx.state(merged), loss

    def split() -> jax.Array:
        nonlocal state
        state, loss = step(state, IMAGES)
        return loss

    for name, times in race({"nnx.jit": lambda: usual(*objects, IMAGES), "split state": split}, 51).items():
        print(f"{name}: {statistics.median(times):.1f} ms")


if __name__ == "__main__":
    main()
