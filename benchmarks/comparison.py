"""Prints the table that compares modules with their PyTorch sources, on the device that JAX finds.

A training step gives the output and the gradients of the input and of every weight. The forward pass alone runs in
evaluation mode. Each ratio is the peer's time over ours, so above 1 we are faster. An error is the worst
relative distance from PyTorch's results in float64.
"""

import contextlib
import copy
import dataclasses
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Annotated, Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room on the same GPU
os.environ.setdefault("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1")  # or a second run would time no compilation

import flax
import jax
import numpy as np
import torch
import typer
from flax import nnx
from timing import race, ratio

ON_GPU = jax.default_backend() == "gpu"
DEVICE = "cuda" if ON_GPU else "cpu"
COLUMNS = (
    *("Work", "Step, ms", "Target", "PyTorch", "`torch.compile`", "Stock Flax"),
    *("Forward, ms", "PyTorch, forward", "Compiling, s: ours / `torch.compile` / Flax", "Error: ours / PyTorch"),
)

Run = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Work:
    """One row. Each module takes one float array, and returns an array or a tuple that starts with one."""

    name: str
    shape: tuple[int, ...]
    source: Callable[[], torch.nn.Module]
    """Must have no dropout, so that the results can be compared."""
    convert: Callable[[torch.nn.Module, torch.Tensor], nnx.Module]
    """Makes our module from the source and an example input."""
    stock: Callable[[], nnx.Module] | None = None
    target: float | None = None
    dtype: str = "float32"
    tolerance: float = 1e-2 if ON_GPU else 1e-4


def flax_runs(module: nnx.Module, x: np.ndarray, cotangent: np.ndarray) -> tuple[Run, Run]:
    """The training step and the forward pass."""
    module.train()
    training, params, rest = nnx.split(module, nnx.Param, ...)
    module.eval()
    evaluation = nnx.split(module, nnx.Param, ...)[0]
    params = jax.tree.map(lambda param: param.astype(x.dtype), params)

    def call(graph: nnx.GraphDef, params: nnx.State, rest: nnx.State, x: jax.Array) -> tuple[jax.Array, nnx.State]:
        module = nnx.merge(graph, params, rest, copy=True)
        return jax.tree.leaves(module(x))[0], nnx.state(module, nnx.BatchStat)

    @jax.jit
    def step(params: nnx.State, rest: nnx.State, x: jax.Array, cotangent: jax.Array) -> tuple:
        output, pull_back, moved = jax.vjp(lambda params, x: call(training, params, rest, x), params, x, has_aux=True)
        return output, *pull_back(cotangent.astype(output.dtype)), moved

    forward = jax.jit(lambda *operands: call(evaluation, *operands)[0])
    operands = jax.device_put((params, rest, x, cotangent))
    return lambda: step(*operands), lambda: forward(*operands[:3])


def torch_output(module: Callable, x: torch.Tensor) -> torch.Tensor:
    return output[0] if isinstance(output := module(x), tuple) else output


def torch_runs(module: Any, x: np.ndarray, cotangent: np.ndarray) -> tuple[Run, Run]:
    leaf, d_output = torch.tensor(x, device=DEVICE, requires_grad=True), torch.tensor(cotangent, device=DEVICE)
    params, wait = list(module.parameters()), torch.get_device_module(DEVICE).synchronize

    def step() -> tuple:
        output = torch_output(module if module.training else module.train(), leaf)
        d_x, *d_params = torch.autograd.grad(output, [leaf, *params], d_output)
        wait()
        return output, d_params, d_x

    @torch.inference_mode()
    def forward() -> torch.Tensor:
        output = torch_output(module.eval() if module.training else module, leaf)
        wait()
        return output

    return step, forward


def results(step: Run, forward: Run) -> list[np.ndarray]:
    """Both outputs, the input's gradient, and the norm of the weights' gradients, which no layout changes."""
    evaluated, (output, d_params, d_x) = jax.tree.map(
        lambda a: np.asarray(a.detach().cpu() if isinstance(a, torch.Tensor) else a, np.float64),
        (forward(), step()[:3]),
    )
    return [evaluated, output, d_x, np.linalg.norm([np.linalg.norm(d.ravel()) for d in jax.tree.leaves(d_params)])]


def distance(arrays: list[np.ndarray], exact: list[np.ndarray]) -> float:
    return np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(arrays, exact, strict=True)])


def first_call(run: Run) -> str:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return f"{time.perf_counter() - start:.1f}"


def measure(work: Work, rounds: int, torch_compile: bool) -> tuple[list[str], bool]:
    """The row's cells, and whether our results are right."""
    torch.manual_seed(0)
    rng, source = np.random.default_rng(0), work.source().eval()
    example = torch.tensor(rng.standard_normal(work.shape, np.float32))
    arrays = [a.astype(work.dtype) for a in (example.numpy(), rng.normal(size=torch_output(source, example).shape))]
    exact = results(*torch_runs(copy.deepcopy(source).to(DEVICE, torch.float64), *(a.astype(float) for a in arrays)))
    runs = {"ours": flax_runs(work.convert(source, example), *arrays)}
    runs["torch"] = torch_runs(source.to(DEVICE, getattr(torch, work.dtype)), *arrays)
    compiling = {"ours": first_call(runs["ours"][0])}
    error, own_error = (distance(results(*runs[name]), exact) for name in ("ours", "torch"))

    if work.stock:
        runs["flax"] = flax_runs(work.stock(), *arrays)
        compiling["flax"] = first_call(runs["flax"][0])
    if torch_compile:
        torch.compiler.reset()
        with contextlib.suppress(torch._dynamo.exc.Unsupported):  # it refuses recurrent layers
            compiled = torch_runs(torch.compile(source, fullgraph=True), *arrays)
            compiling["compiled"], runs["compiled"] = first_call(compiled[0]), compiled

    steps = race({name: step for name, (step, _) in runs.items()}, rounds)
    forwards = race({name: runs[name][1] for name in ("ours", "torch")}, rounds)
    return [
        work.name,
        f"{statistics.median(steps['ours']):.1f}",
        str(work.target or "-"),
        *(
            f"{ratio(steps[peer], steps['ours']):.2f}" if peer in steps else "-"
            for peer in ("torch", "compiled", "flax")
        ),
        f"{statistics.median(forwards['ours']):.1f}",
        f"{ratio(forwards['torch'], forwards['ours']):.2f}",
        " / ".join(compiling.get(name, "-") for name in ("ours", "compiled", "flax")),
        f"{error:.0e} / {own_error:.0e}",
    ], error <= max(work.tolerance, 3 * own_error)  # rounding flips ReLUs in PyTorch too


def run_command(workloads: Iterable[Work]) -> None:
    def main(
        only: Annotated[str, typer.Option(help="Runs the rows whose name contains this.")] = "",
        rounds: Annotated[int, typer.Option(min=1)] = 15,
        torch_compile: Annotated[bool, typer.Option(help="On a CPU it needs a C++ compiler.")] = True,
    ) -> None:
        torch.backends.cuda.matmul.allow_tf32 = True  # as JAX's default precision does
        print(f"{jax.devices()[0].device_kind}, {torch.get_num_threads()} threads;", end=" ")
        print(f"jax {jax.__version__}, flax {flax.__version__}, torch {torch.__version__}\n")
        print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
        wrong = []
        for work in workloads:
            if only in work.name:
                cells, is_right = measure(work, rounds, torch_compile)
                print("| " + " | ".join(cells) + " |", flush=True)
                wrong += [] if is_right else [work.name]
        if wrong:
            raise SystemExit(f"The results differ from PyTorch's in: {'; '.join(wrong)}.")

    typer.run(main)
