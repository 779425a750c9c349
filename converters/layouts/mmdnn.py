"""The layouts of Paddle-Lite's MMDNN weights, which are the same whichever framework saved them.

A part's tensors are `wi` and `wh`, or `w` and `b`. A block takes those under the part's path, `grnn_fw.wi`, or under
the name of its fused operator's slot, `grnn_fw_wi`.
"""

import dataclasses
from collections.abc import Iterator

from flax import nnx

from converters.common.frameworks import Framework
from converters.layouts.slots import TRANSPOSED, Layout, Slot
from converters.layouts.table import layer_slots
from fusedops.mmdnn import GRNN, MMDNN, MatchConvTopk, MergeAll, SearchAttention
from fusedops.mmdnn.encoders import Encoder

FC_LAYOUT = TRANSPOSED
"""`[outputs, inputs]`: PyTorch's layout, not that of Paddle's own linear layer."""


def grnn_layout(inputs: int, hidden: int) -> Layout:
    """`[3, hidden, inputs]`, for a kernel `[inputs, 3 * hidden]` with its gates in the same order."""
    return Layout(axes=(1, 0), shape=(3, hidden, inputs))


def conv_layout(height: int, width: int, inputs: int, outputs: int) -> Layout:
    """One row for each output, for a kernel `[height, width, inputs, outputs]`."""
    return Layout(axes=(3, 2, 0, 1), shape=(outputs, inputs * height * width))


def _part_slots(part: nnx.Module) -> Iterator[Slot]:
    if isinstance(part, GRNN):
        yield Slot("wi", (part.kernel_ih,), grnn_layout(part.input_size, part.hidden_size))
        yield Slot("wh", (part.kernel_hh,), grnn_layout(part.hidden_size, part.hidden_size))
    elif isinstance(part, SearchAttention | nnx.Linear):
        yield Slot("w", (part.kernel,), FC_LAYOUT)
        if part.bias is not None:
            yield Slot("b", (part.bias,))


@layer_slots.register
def _part(layer: GRNN | SearchAttention, framework: Framework) -> Iterator[Slot]:
    for slot in _part_slots(layer):  # with the names of the unfused operators' slots
        yield dataclasses.replace(slot, aliases=(slot.name.capitalize(),))


@layer_slots.register
def _block(layer: Encoder | MergeAll | MMDNN, framework: Framework) -> Iterator[Slot]:
    if not isinstance(layer, MergeAll):
        yield Slot("emb_tbl", (layer.embedding.embedding,), aliases=("embedding.weight",))
    for name, part in vars(layer).items():
        for slot in _part_slots(part):
            yield dataclasses.replace(slot, name=f"{name}_{slot.name}", aliases=(f"{name}.{slot.name}",))


@layer_slots.register
def _match(layer: MatchConvTopk, framework: Framework) -> Iterator[Slot]:
    yield Slot("input_w", (layer.match_kernel,), aliases=("match.w",))
    yield Slot("conv_w", (layer.conv_kernel,), conv_layout(*layer.conv_kernel.shape), aliases=("conv.w",))
