"""Prints the table that compares modules with their PyTorch sources, on the device that JAX finds.

An operator's step gives the output and the gradients of the input and of every weight. A whole model's step has dropout
on, and ends in an AdamW update. The forward pass alone runs in evaluation mode. Each ratio is the peer's time over
ours, so above 1 we are faster. An error is the worst relative distance from PyTorch's results in float64.
"""

import contextlib
import copy
import dataclasses
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room on the same GPU
os.environ.setdefault("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1")  # or a second run would time no compilation

import flax
import jax
import numpy as np
import steps
import torch
from counting import count_multiplications
from flax import nnx
from limit import Limit
from steps import DEVICE, ON_GPU, Run
from timing import print_table, race, ratio

import converters
from fusedops.kernels.native import library


@dataclasses.dataclass(frozen=True)
class Work:
    """One row. Each module takes one array, and returns an array or a tuple that starts with one."""

    name: str
    shape: tuple[int, ...]
    source: Callable[[], torch.nn.Module]
    convert: Callable[[torch.nn.Module, torch.Tensor], nnx.Module]
    """Makes our module from the source and an example input."""
    stock: Callable[[], nnx.Module] | None = None
    dtype: str = "float32"
    vocabulary: int | None = None
    """If given, the input is ids below this."""
    is_whole_model: bool = False
    tolerance: float = 1e-2 if ON_GPU else 1e-4


@dataclasses.dataclass(frozen=True)
class Result:
    work: Work
    multiplications: float
    step_times: dict[str, list[float]]
    forward_times: dict[str, list[float]]
    compile_times: dict[str, str]
    error: float
    torch_error: float

    @property
    def is_right(self) -> bool:
        return self.error <= max(self.work.tolerance, 3 * self.torch_error)  # rounding flips ReLUs in PyTorch too

    @property
    def speedups(self) -> dict[str, float]:
        """Each contestant's time for a step, divided by ours."""
        return {peer: ratio(times, self.step_times["ours"]) for peer, times in self.step_times.items()}

    def cells(self, limit: Limit) -> dict[str, str]:
        times, forward = self.step_times, self.forward_times
        ratios = {peer: f"{speedup:.2f}" for peer, speedup in self.speedups.items()}
        return {
            "Work": self.work.name,
            "Step, ms": f"{statistics.median(times['ours']):.1f}",
            "Limit, ms": "-" if ON_GPU else f"{limit.milliseconds(self.multiplications):.1f}",
            "PyTorch": ratios["torch"],
            "`torch.compile`": ratios.get("compiled", "-"),
            "Stock Flax": ratios.get("flax", "-"),
            "Forward, ms": f"{statistics.median(forward['ours']):.1f}",
            "PyTorch, forward": f"{ratio(forward['torch'], forward['ours']):.2f}",
            "Compiling, s: ours / `torch.compile` / Flax": " / ".join(
                self.compile_times.get(name, "-") for name in ("ours", "compiled", "flax")
            ),
            "Error: ours / PyTorch": f"{self.error:.0e} / {self.torch_error:.0e}",
        }


def summary(gradients: Run, forward: Run, by_name: Callable[[Any], dict[str, Any]]) -> dict[str, np.ndarray]:
    """Both outputs, and each gradient under PyTorch's name for its weight."""
    output, d_params, d_x = gradients()
    results = {"eval output": forward(), "output": output, "input": d_x, **by_name(d_params)}
    return {
        name: np.asarray(x.detach().cpu() if isinstance(x, torch.Tensor) else x, np.float64)
        for name, x in results.items()
    }


def flax_summary(module: nnx.Module, x: np.ndarray, cotangent: np.ndarray, forward: Run) -> dict[str, np.ndarray]:
    def by_name(d_params: nnx.State) -> dict[str, np.ndarray]:
        twin = nnx.clone(module)
        nnx.update(twin, d_params)
        return converters.export_weights(twin, "torch")

    return summary(steps.flax_gradients(module, x, cotangent), forward, by_name)


def torch_summary(source: torch.nn.Module, x: np.ndarray, cotangent: np.ndarray, dtype: str) -> dict[str, np.ndarray]:
    """Of a copy in that dtype, without dropout."""
    module = copy.deepcopy(source).to(DEVICE, getattr(torch, dtype))
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
        elif isinstance(layer, torch.nn.MultiheadAttention):
            layer.dropout = 0.0
    x = x.astype(dtype) if x.dtype.kind == "f" else x
    forward = steps.torch_forward(copy.deepcopy(module), x)  # the training step moves the statistics
    names = dict(module.named_parameters())
    gradients = steps.torch_gradients(module, x, cotangent.astype(dtype))
    return summary(gradients, forward, lambda d_params: dict(zip(names, d_params, strict=True)))


def distance(results: dict[str, np.ndarray], exact: dict[str, np.ndarray]) -> float:
    """A gradient that is zero but for rounding, as that of the keys' bias is, is measured against the largest."""
    floor = 1e-3 * max(map(np.linalg.norm, exact.values()))
    return np.max([np.linalg.norm(results[name] - x) / max(np.linalg.norm(x), floor) for name, x in exact.items()])


def first_call(run: Run) -> str:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return f"{time.perf_counter() - start:.1f}"


def in_dtype(module: nnx.Module, dtype: str) -> nnx.Module:
    nnx.update(module, jax.tree.map(lambda param: param.astype(dtype), nnx.state(module, nnx.Param)))
    return module


def measure(work: Work, rounds: int, torch_compile: bool) -> Result:
    torch.manual_seed(0)
    rng, source = np.random.default_rng(0), work.source().train()
    x = rng.integers(1, work.vocabulary, work.shape) if work.vocabulary else rng.standard_normal(work.shape, np.float32)
    example = torch.tensor(x)
    counted = example.clone().requires_grad_(not work.is_whole_model)
    multiplications = count_multiplications(lambda: steps.first_output(source(counted)))
    source.zero_grad()
    cotangent = rng.normal(size=steps.first_output(source(example)).shape).astype(work.dtype)
    x = x if work.vocabulary else x.astype(work.dtype)

    ours = in_dtype(work.convert(source, example), work.dtype)
    flax_step = steps.flax_update if work.is_whole_model else steps.flax_gradients
    torch_step = steps.torch_update if work.is_whole_model else steps.torch_gradients
    runs = {"ours": flax_step(ours, x, cotangent)}
    compile_times = {"ours": first_call(runs["ours"])}
    forwards = {"ours": steps.flax_forward(ours, x)}

    exact = torch_summary(source, x, cotangent, "float64")
    error = distance(flax_summary(ours, x, cotangent, forwards["ours"]), exact)
    torch_error = distance(torch_summary(source, x, cotangent, work.dtype), exact)

    source.to(DEVICE, getattr(torch, work.dtype))
    runs["torch"], forwards["torch"] = torch_step(source, x, cotangent), steps.torch_forward(source, x)
    if work.stock:
        runs["flax"] = flax_step(in_dtype(work.stock(), work.dtype), x, cotangent)
        compile_times["flax"] = first_call(runs["flax"])
    if torch_compile:
        torch.compiler.reset()
        with contextlib.suppress(torch._dynamo.exc.Unsupported):  # it refuses recurrent layers
            compiled = torch_step(torch.compile(source, fullgraph=True), x, cotangent)
            compile_times["compiled"] = first_call(compiled)
            runs["compiled"] = compiled
    return Result(work, multiplications, race(runs, rounds), race(forwards, rounds), compile_times, error, torch_error)


def compare(workloads: Iterable[Work], rounds: int, torch_compile: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = True  # as JAX's default precision does
    limit, results = Limit(), []
    for work in workloads:
        print(f"Timing {work.name}", file=sys.stderr)
        results.append(measure(work, rounds, torch_compile))
        if not ON_GPU:
            limit.measure(torch)
    if not results:
        return

    print(f"{jax.devices()[0].device_kind}, {torch.get_num_threads()} threads;", end=" ")
    print(f"jax {jax.__version__}, flax {flax.__version__}, torch {torch.__version__}.")
    if not ON_GPU:
        print(f"Native kernels: {library.instruction_set()}. {limit}")
    print_table([result.cells(limit) for result in results])
    if wrong := [result.work.name for result in results if not result.is_right]:
        raise SystemExit(f"The results differ from PyTorch's in: {'; '.join(wrong)}.")
