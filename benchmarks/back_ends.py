"""Times each native kernel beside its version in XLA, forward and backward. One that XLA matches should be deleted."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_table, race

from fusedops import Ragged, dot_product_attention
from fusedops.kernels import cells
from fusedops.kernels.backends import preferring
from fusedops.kernels.convolution import convolve
from fusedops.kernels.experts import grouped_product
from fusedops.kernels.images import match_conv_topk
from fusedops.kernels.normalization import batch_norm, static_batch_norm
from fusedops.kernels.pooling import max_pool
from fusedops.kernels.scan import Weights, scan
from fusedops.kernels.windows import Geometry

Case = tuple[str, Callable[..., jax.Array], list[tuple[int, ...]]]
"""A name, a function, and the shapes of its arguments."""


def _convolution(name: str, shape: tuple[int, ...], side: int, outputs: int, stride: int = 1, groups: int = 1) -> Case:
    function = functools.partial(convolve, window_strides=(stride, stride), padding="SAME", feature_group_count=groups)
    return name, function, [shape, (side, side, shape[-1] // groups, outputs)]


def _experts(rows: int, experts: int, inputs: int, outputs: int) -> Case:
    ends = np.random.default_rng(0).multinomial(rows, np.full(experts, 1 / experts)).cumsum().astype(np.int32)

    def multiply(x: jax.Array, weights: jax.Array) -> jax.Array:
        return grouped_product(x, weights.mT, jnp.asarray(ends))

    return f"{experts} experts", multiply, [(rows, inputs), (experts, outputs, inputs)]


def _recurrence(name: str, cell: cells.Cell, gates: int, parts: int, batch: int, hidden: int) -> Case:
    def run(x: jax.Array, kernel_ih: jax.Array, kernel_hh: jax.Array) -> jax.Array:
        weights = Weights(kernel_ih / hidden, kernel_hh / hidden, None, None)
        return scan(cell, weights, x, (jnp.zeros((batch, hidden)),) * parts)[0]

    return name, run, [(100, batch, hidden), *[(hidden, gates * hidden)] * 2]


def _match(x: jax.Array, y: jax.Array, *kernels: jax.Array) -> jax.Array:
    x_lengths, y_lengths = (np.linspace(text.shape[1] // 2, text.shape[1], len(text)).astype(int) for text in (x, y))
    return match_conv_topk(Ragged(x, x_lengths), Ragged(y, y_lengths), *kernels, (1, 3, 5)).values


def cases() -> Iterator[Case]:
    yield "Attention", dot_product_attention, [(4, 197, 6, 64)] * 3
    yield "Attention", dot_product_attention, [(2, 1500, 6, 64)] * 3
    yield "Causal attention", functools.partial(dot_product_attention, is_causal=True), [(2, 256, 9, 64)] * 3
    yield _convolution("3x3 convolution", (8, 20, 20, 128), 3, 128)
    yield _convolution("3x3 convolution, stride 2", (8, 20, 20, 256), 3, 256, stride=2)
    yield _convolution("1x1 convolution", (8, 20, 20, 512), 1, 128)
    yield _convolution("7x7 depthwise convolution", (4, 56, 56, 96), 7, 96, groups=96)
    yield _convolution("3x3 depthwise convolution, stride 2", (8, 40, 40, 144), 3, 144, stride=2, groups=144)
    transposed = functools.partial(convolve, window_strides=(1, 1), padding=[(2, 2)] * 2, lhs_dilation=(2, 2))
    yield "4x4 transposed convolution", transposed, [(4, 24, 24, 128), (4, 4, 128, 64)]
    for shape in ((8, 40, 40, 256), (8, 10, 10, 256)):
        yield "Batch norm", lambda *arrays: batch_norm(*arrays, 1e-5, 3)[0], [shape, (256,), (256,)]
    stored = jnp.zeros(256), jnp.ones(256)
    shapes = [(8, 40, 40, 256), (256,), (256,)]
    yield "Static batch norm", lambda *arrays: static_batch_norm(*arrays, *stored, 1e-5, 3), shapes
    for side in (2, 3):
        geometry = Geometry((side, side), (2, 2), ((side - 2, side - 2),) * 2, (1, 1))
        yield f"{side}x{side} max pooling", functools.partial(max_pool, geometry=geometry), [(8, 80, 80, 64)]
    yield _experts(1024, 4, 512, 1024)
    yield _experts(2048, 32, 512, 256)
    yield "Matching", _match, [(64, 12, 256), (64, 40, 256), (256, 5, 256), (5, 5, 5, 5)]
    yield _recurrence("LSTM", cells.LSTMCell(), 4, 2, 32, 256)
    yield _recurrence("GRU", cells.GRUCell(), 3, 1, 8, 128)


def step(function: Callable[..., jax.Array], arrays: list[jax.Array], implementation: str) -> Callable[[], Any]:
    def with_gradients(arrays: list[jax.Array], cotangent: jax.Array) -> Any:
        output, pull_back = jax.vjp(function, *arrays)
        return output, pull_back(cotangent)

    with preferring(implementation):
        output = jax.eval_shape(function, *arrays)
        cotangent = jnp.ones(output.shape, output.dtype)
        compiled = jax.jit(with_gradients).lower(arrays, cotangent).compile()
    return functools.partial(compiled, arrays, cotangent)


def main() -> None:
    rng = np.random.default_rng(0)
    rows = []
    for name, function, shapes in cases():
        arrays = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
        times = race({f"{title}, ms": step(function, arrays, title.lower()) for title in ("Native", "XLA")}, rounds=5)
        medians = {title: f"{statistics.median(each):.1f}" for title, each in times.items()}
        rows.append({"Kernel": name, "Input": " x ".join(map(str, shapes[0])), **medians})
    print(f"jax {jax.__version__}")
    print_table(rows)


if __name__ == "__main__":
    main()
