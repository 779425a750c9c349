"""The layout table: for each kind of layer, its tensors' names and layouts in PyTorch and in Paddle."""

import functools
from collections.abc import Iterator
from typing import Any

from flax import nnx

from converters.common.frameworks import Framework
from converters.layouts.slots import SAME, TRANSPOSED, Layout, Slot
from fusedops.attention import MultiHeadAttention
from fusedops.batchnorm import Normalization
from fusedops.recurrent import Recurrent


def _slot(name: str, variable: nnx.Variable | None, layout: Layout = SAME, **options: Any) -> Iterator[Slot]:
    if variable is not None:
        yield Slot(name, (variable,), layout, **options)


@functools.singledispatch
def layer_slots(layer: nnx.Module, framework: Framework) -> Iterator[Slot]:
    """The slots that `layer` names itself. Variables and children that these leave out go by their own names."""
    yield from ()


@layer_slots.register
def _linear(layer: nnx.Linear, framework: Framework) -> Iterator[Slot]:
    if framework == "torch":
        yield from _slot("weight", layer.kernel, TRANSPOSED)
    else:
        yield from _slot("weight", layer.kernel, output_axis=1)


@layer_slots.register
def _convolution(layer: nnx.Conv, framework: Framework) -> Iterator[Slot]:
    rank = len(layer.kernel_size)
    yield from _slot("weight", layer.kernel, Layout(axes=(rank + 1, rank, *range(rank))))


@layer_slots.register
def _transposed_convolution(layer: nnx.ConvTranspose, framework: Framework) -> Iterator[Slot]:
    rank = len(layer.kernel_size)
    window = tuple(range(rank))
    # Both frameworks compute a convolution's gradient. Flax mirrors the window for that only with `transpose_kernel`.
    layout = (
        Layout(axes=(rank + 1, rank, *window)) if layer.transpose_kernel else Layout(window, (rank, rank + 1, *window))
    )
    yield from _slot("weight", layer.kernel, layout, output_axis=1)


@layer_slots.register
def _embedding(layer: nnx.Embed, framework: Framework) -> Iterator[Slot]:
    yield from _slot("weight", layer.embedding)


@layer_slots.register
def _norm(
    layer: nnx.LayerNorm | nnx.GroupNorm | nnx.RMSNorm | nnx.InstanceNorm, framework: Framework
) -> Iterator[Slot]:
    yield from _slot("weight", layer.scale, aliases=("scale", "gamma"))
    yield from _slot("bias", getattr(layer, "bias", None), aliases=("beta",))


@layer_slots.register
def _batch_norm(layer: Normalization | nnx.BatchNorm, framework: Framework) -> Iterator[Slot]:
    mean, variance = ("running_mean", "running_var") if framework == "torch" else ("_mean", "_variance")
    yield from _slot("weight", layer.scale)
    yield from _slot(mean, layer.mean)
    yield from _slot(variance, layer.var)
    if hasattr(layer, "batches"):
        yield Slot("num_batches_tracked", (layer.batches,), optional=True)
    else:
        yield Slot("num_batches_tracked", (), optional=True)


@layer_slots.register
def _attention(layer: MultiHeadAttention, framework: Framework) -> Iterator[Slot]:
    for name in ("bias_k", "bias_v"):
        yield from _slot(name, getattr(layer, name), Layout(shape=(1, 1, layer.num_kv_heads * layer.head_dim)))
    is_square = layer.num_heads == layer.num_kv_heads and layer.num_heads * layer.head_dim == layer.embed_dim
    if framework == "paddle" or not is_square:  # PyTorch's own layer has no other sizes
        return  # the four projections are linear layers with the names of ours
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    if not all(isinstance(linear, nnx.Linear) for linear in projections):
        return
    if layer.kdim == layer.vdim == layer.embed_dim:
        yield Slot("in_proj_weight", tuple(linear.kernel for linear in projections), TRANSPOSED)
    else:
        for letter, linear in zip("qkv", projections, strict=True):
            yield from _slot(f"{letter}_proj_weight", linear.kernel, TRANSPOSED)
    if biases := tuple(linear.bias for linear in projections if linear.bias is not None):
        yield Slot("in_proj_bias", biases)


@layer_slots.register
def _recurrent(layer: Recurrent, framework: Framework) -> Iterator[Slot]:
    for row, cell in enumerate(layer.cells):
        depth, backward = divmod(row, 1 + layer.bidirectional)
        owner = ("cell_fw", "cell_bw")[backward] if layer.bidirectional else "cell"
        tensors = [
            ("weight_ih", cell.kernel_ih, TRANSPOSED),
            ("weight_hh", cell.kernel_hh, TRANSPOSED),
            ("bias_ih", cell.bias_ih, SAME),
            ("bias_hh", cell.bias_hh, SAME),
            ("weight_hr", cell.kernel_hr, TRANSPOSED) if framework == "torch" else ("weight_ho", cell.kernel_hr, SAME),
        ]
        for tensor, variable, layout in tensors:
            names = [f"{tensor}_l{depth}{'_reverse' if backward else ''}"]
            twins = tuple(names) if framework == "paddle" else ()
            if framework == "paddle":
                # Paddle stores both. The nested name comes first: with `proj_size`, the flat names are mixed up.
                names.insert(0, f"{depth}.{owner}.{tensor}")
                names += [f"{owner}.{tensor}"] * (layer.num_layers == 1)  # a cell inside `RNN` or `BiRNN`
            names += [tensor] * (len(layer.cells) == 1)  # a bare cell
            yield from _slot(names[0], variable, layout, aliases=tuple(names[1:]), twins=twins)
