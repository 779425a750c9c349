"""The packed parameters of PyTorch's dynamically quantised layers, under the names of the float layers' weights."""

from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np

from converters.common.errors import ConversionError
from converters.formats import pickles
from converters.formats.pickles import Placeholder
from converters.formats.torch_objects import GLOBALS, Storage, Tensor, strided_view

HOLDERS = ("_packed_params", "_all_weight_values")
"""The submodules in which a quantised layer keeps them."""


class QuantizedTensor(Tensor):
    """Its `data` are the floats that the stored integers stand for."""

    def __init__(self, storage: Storage, offset: int, shape: Any, strides: Any, scheme: tuple, *rest: Any) -> None:
        integers = strided_view(storage.data, offset, shape, strides)
        _, steps, zero_points, *axis = scheme
        self.limits = np.iinfo(integers.dtype)
        self.axis: int | None = axis[0] if axis else None
        self.steps = np.ravel(getattr(steps, "data", steps)).astype(np.float32)
        self.zero_points = np.ravel(getattr(zero_points, "data", zero_points)).astype(np.float32)
        per_channel = [-1 if index == self.axis else 1 for index in range(integers.ndim)]
        super().__init__((integers - self.zero_points.reshape(per_channel)) * self.steps.reshape(per_channel))


class PackedLinear:
    """The weight is a `QuantizedTensor`, unless the layer was quantised to float16."""

    weight: Tensor | None = None
    bias: Tensor | None = None

    def __setstate__(self, state: tuple) -> None:
        self.weight, self.bias = state
        if not (isinstance(self.weight, Tensor) and isinstance(self.bias, Tensor | None)):
            raise ConversionError("the packed parameters of a quantised layer are not a weight and a bias")


class PackedCell:
    """One layer and direction of a recurrent layer."""

    by_input = by_state = PackedLinear()
    reduce_range = False

    def __setstate__(self, state: tuple) -> None:
        kind, _biases, _floats, integers, packed = state
        if kind not in ("quantized_dynamic", "quantized_fp16"):
            raise ConversionError(f"recurrent layers that are packed as {kind!r} are not supported")
        self.by_input, self.by_state = packed
        self.reduce_range = bool(integers and integers[0])


SCRIPT_GLOBALS: pickles.Globals = {
    **GLOBALS,
    "torch._utils._rebuild_qtensor": QuantizedTensor,
    "__torch__.torch.classes.quantized.LinearPackedParamsBase": PackedLinear,
    "__torch__.torch.classes.rnn.CellParamsBase": PackedCell,
}


def is_holder(module: Any) -> TypeGuard[Placeholder]:
    return isinstance(module, Placeholder) and module.origin.endswith((".LinearPackedParams", ".PackedParameter"))


def attributes_of(module: Placeholder) -> dict[str, Any]:
    """Older versions of PyTorch pickled a linear layer's holder as a tuple, for code of its own to unpack."""
    match module.state:
        case (Tensor() as weight, Tensor() | None as bias, bool(training), int(dtype)) if is_holder(module):
            packed = PackedLinear()
            packed.__setstate__((weight, bias))
            return {"_packed_params": packed, "training": training, "dtype": dtype}
    return module.attributes


def _packed_linears(attributes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each with the ending of its tensors' names."""
    if is_holder(holder := attributes.get("_packed_params")):  # a linear layer
        yield "", attributes_of(holder).get("_packed_params")
    for ending in ("_ih", "_hh"):  # a cell
        yield ending, attributes.get(f"_packed_weight{ending}")

    holders = getattr(attributes.get("_all_weight_values"), "attributes", {})
    cells = [holder.attributes.get("param") for holder in holders.values() if is_holder(holder)]
    directions = 2 if attributes.get("bidirectional") else 1
    for index, cell in enumerate(cells):
        depth, is_reverse = divmod(index, directions)
        ending = f"_l{depth}_reverse" if is_reverse else f"_l{depth}"
        if isinstance(cell, PackedCell):
            yield f"_ih{ending}", cell.by_input
            yield f"_hh{ending}", cell.by_state


def float_weights(module: Placeholder) -> dict[str, Tensor]:
    """Empty unless `module` is a quantised layer."""
    found: dict[str, Tensor | None] = {}
    for ending, packed in _packed_linears(module.attributes):
        if isinstance(packed, PackedLinear):
            found |= {f"weight{ending}": packed.weight, f"bias{ending}": packed.bias}
    return {name: tensor for name, tensor in found.items() if tensor is not None}
