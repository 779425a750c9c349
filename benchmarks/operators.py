"""Times one training step of each operator beside PyTorch and stock Flax: `python benchmarks/operators.py`.

A step is the forward pass and the gradients of the input and of every weight, in float32.
"""

import dataclasses
import platform
import statistics
from collections.abc import Callable, Iterator
from typing import Annotated

import flax
import jax
import numpy as np
import torch
import typer
from flax import nnx
from timing import race, ratio

import converters
import fusedops

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


@dataclasses.dataclass
class Work:
    name: str
    shape: tuple[int, int, int]
    source: torch.nn.Module
    ours: nnx.Module
    stock: nnx.Module


def workloads() -> Iterator[Work]:
    rngs = nnx.Rngs(0)
    for kind, cell in [("LSTM", nnx.OptimizedLSTMCell), ("GRU", nnx.GRUCell)]:
        for batch, steps, width in [(1, 256, 128), (32, 128, 128), (32, 64, 512)]:
            yield Work(
                f"{kind}, batch {batch}, {steps} steps, width {width}",
                (batch, steps, width),
                getattr(torch.nn, kind)(width, width, batch_first=True),
                getattr(fusedops, kind)(width, width, rngs=rngs),
                nnx.RNN(cell(width, width, rngs=rngs)),
            )
    for batch, steps, width, heads in [(8, 128, 512, 8), (1, 2048, 256, 4)]:
        yield Work(
            f"Attention, batch {batch}, {steps} tokens, width {width}, {heads} heads",
            (batch, steps, width),
            torch.nn.MultiheadAttention(width, heads, batch_first=True),
            fusedops.MultiHeadAttention(width, heads, rngs=rngs),
            nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs),
        )


def flax_step(module: nnx.Module, x: np.ndarray) -> Callable[[], jax.Array]:
    graph, params, rest = nnx.split(module, nnx.Param, ...)

    def loss(params: nnx.State, x: jax.Array) -> jax.Array:
        return jax.numpy.square(jax.tree.leaves(nnx.merge(graph, params, rest, copy=True)(x))[0]).sum()

    step, on_device = jax.jit(jax.grad(loss, argnums=(0, 1))), jax.device_put(x)
    return lambda: jax.block_until_ready(step(params, on_device))[1]


def torch_step(module: torch.nn.Module, x: np.ndarray) -> Callable[[], torch.Tensor]:
    module, leaf = module.to(DEVICE), torch.tensor(x, device=DEVICE, requires_grad=True)
    attends = isinstance(module, torch.nn.MultiheadAttention)

    def step() -> torch.Tensor:
        output, _ = module(leaf, leaf, leaf, need_weights=False) if attends else module(leaf)
        gradients = torch.autograd.grad(output.square().sum(), [leaf, *module.parameters()])
        torch.get_device_module(DEVICE).synchronize()
        return gradients[0]

    return step


def main(
    only: Annotated[str, typer.Option(help="Runs the rows whose name contains this.")] = "", rounds: int = 21
) -> None:
    torch.backends.cuda.matmul.allow_tf32 = True  # as JAX's default precision does
    print(f"{jax.devices()[0].device_kind}, {platform.machine()}, {torch.get_num_threads()} threads;", end=" ")
    print(f"jax {jax.__version__}, flax {flax.__version__}, torch {torch.__version__}\n")
    print("| Work | fusedops, ms | PyTorch / fusedops | Flax / fusedops | Gradient error |\n|---|---|---|---|---|")
    for work in workloads():
        if only not in work.name:
            continue
        converters.load_weights(work.ours, work.source.state_dict())
        x = np.random.default_rng(0).standard_normal(work.shape, np.float32)
        steps = {"ours": flax_step(work.ours, x), "torch": torch_step(work.source, x), "flax": flax_step(work.stock, x)}
        expected = steps["torch"]().cpu().numpy()
        error = np.linalg.norm(steps["ours"]() - expected) / np.linalg.norm(expected)
        times = race(steps, rounds)
        ratios = " | ".join(f"{ratio(times[peer], times['ours']):.2f}" for peer in ("torch", "flax"))
        print(f"| {work.name} | {statistics.median(times['ours']):.1f} | {ratios} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
