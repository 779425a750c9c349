"""Times PP-OCRv4 recognition beside Paddle, on the CPU. Its argument is the folder that scripts/finetune_ocr.py takes.

A step gives the gradient of every weight, with batch norms and dropout in evaluation mode. Paddle runs the same
program in its static executor. Each ratio is the peer's time over ours, so above 1 we are faster.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import paddle
import typer
from flax import nnx
from timing import race, ratio

import converters

LOGITS = "linear_170.tmp_1"

Step = Callable[[], list]


def flax_step(model: nnx.Module, x: np.ndarray) -> Step:
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    gradients = jax.jit(jax.grad(lambda params, x: (nnx.merge(graph, params, rest)(x) ** 2).mean()))
    return lambda: jax.tree.leaves(gradients(params, x))


def paddle_step(folder: Path, x: np.ndarray) -> Step:
    executor = paddle.static.Executor(paddle.CPUPlace())
    program, *_ = paddle.static.load_inference_model(str(folder / "inference"), executor)
    block = program.global_block()
    statistics = {op.input(slot)[0] for op in block.ops if op.type == "batch_norm" for slot in ("Mean", "Variance")}
    weights = [v for v in block.vars.values() if v.persistable and v.name not in {"feed", "fetch", *statistics}]
    for variable in block.vars.values():
        variable.stop_gradient = variable.name in {"x", *statistics}
    with paddle.static.program_guard(program):
        gradients = paddle.static.gradients(block.var(LOGITS).square().mean(), weights)
    return lambda: executor.run(program, {"x": x}, gradients)


def norm(gradients: list) -> float:
    return float(np.linalg.norm(np.concatenate([np.ravel(gradient) for gradient in gradients]).astype(np.float64)))


def main(folder: Path, batch: int = 8, width: int = 96, rounds: int = 11, stock: bool = True) -> None:
    """`--no-stock` leaves out the same model with Flax's own convolution."""
    x = np.random.default_rng(0).uniform(-1, 1, (batch, 3, 48, width)).astype(np.float32)
    model = converters.load_model(folder, outputs=LOGITS)
    steps = {"Ours": flax_step(model, x), "Paddle": paddle_step(folder, x)}
    if stock:
        model.set_attributes(conv_general_dilated=jax.lax.conv_general_dilated)
        steps["Stock Flax convolution"] = flax_step(model, x)
    norms, first = {}, {}
    for name, step in steps.items():
        start = time.perf_counter()
        norms[name] = norm(step())
        first[name] = time.perf_counter() - start
    times = race(steps, rounds)
    print("| | Step, ms | Ratio | First step, s | Norm of the gradient |\n" + "|---" * 5 + "|")
    for name, each in times.items():
        cells = f"{statistics.median(each):.0f} | {ratio(each, times['Ours']):.2f} | {first[name]:.0f}"
        print(f"| {name} | {cells} | {norms[name]:.6g} |")
    if not np.allclose(list(norms.values()), norms["Paddle"], rtol=1e-3):
        raise SystemExit("The gradients differ from Paddle's.")


if __name__ == "__main__":
    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        typer.run(main)
