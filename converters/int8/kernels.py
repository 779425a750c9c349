"""The weights that are rounded, and their scale for each output channel."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from converters.fluid import FluidGRU, FluidLSTM
from converters.graph.nodes import Node, leaves
from converters.ops.recurrent import CELLS
from converters.runtime.executor import GraphModule, follow
from converters.runtime.variables import Member
from fusedops.kernels.fluid import unpack_gru
from fusedops.mmdnn import GRNN
from fusedops.quant import scale_of
from fusedops.recurrent import Recurrent

LAYERS = nnx.Linear | nnx.Conv | nnx.ConvTranspose | Recurrent | FluidGRU | FluidLSTM | GRNN


class Kernel(NamedTuple):
    variable: nnx.Variable
    axis: int | None = -1
    """Of the output channels. None for the packed weight of Paddle's GRU."""
    partner: "Kernel | None" = None
    """A recurrent layer adds two products, so its input weight leaves room for the hidden one."""

    def _channels(self) -> Float[Array, "rest channels"]:
        weight = self.variable[...]
        if self.axis is None:
            return jnp.concatenate(unpack_gru(weight), 1)
        return jnp.moveaxis(weight, self.axis, -1).reshape(-1, weight.shape[self.axis])

    def scales(self) -> Float[Array, " channels"]:
        return scale_of(jnp.concatenate([kernel._channels() for kernel in (self, self.partner) if kernel]), -1)[0]

    def spread_scales(self) -> Float[Array, "..."]:
        """Shaped to broadcast against the weight."""
        scales, shape = self.scales(), self.variable.shape
        if self.axis is None:
            parts = jnp.split(scales, [2 * shape[0]])
            return jnp.concatenate([jnp.tile(part, shape[0]) for part in parts]).reshape(shape)
        return jnp.moveaxis(scales.reshape(-1, *[1] * (len(shape) - 1)), 0, self.axis)


def _recurrent(
    inputs: nnx.Variable | None, hidden: nnx.Variable, axis: int = -1, is_packed: bool = False
) -> list[Kernel]:
    partner = Kernel(hidden, None if is_packed else axis)
    return [partner] if inputs is None else [Kernel(inputs, axis, partner), partner]


def kernels_of(layer: Any) -> list[Kernel]:
    """Empty unless `layer` is one of `LAYERS`."""
    match layer:
        case nnx.Linear() | nnx.Conv() | nnx.ConvTranspose():
            return [Kernel(layer.kernel, -2 if getattr(layer, "transpose_kernel", False) else -1)]
        case Recurrent():
            projections = [Kernel(cell.kernel_hr) for cell in layer.cells if cell.kernel_hr is not None]
            return [*(k for cell in layer.cells for k in _recurrent(cell.kernel_ih, cell.kernel_hh)), *projections]
        case FluidGRU() | FluidLSTM():
            return _recurrent(layer.weight_x, layer.weight_h, is_packed=isinstance(layer, FluidGRU))
        case GRNN():
            return _recurrent(layer.kernel_ih, layer.kernel_hh)
    return []


def kernels_in_code(module: GraphModule) -> Iterator[Kernel]:
    """Those that the module's operators read as they lie in the source, because no layer took them."""

    def weights(node: Node) -> list[Any]:
        found = [follow(module, leaf.path) for leaf in leaves(node.args[1:]) if isinstance(leaf, Member)]
        return [variable for variable in found if isinstance(variable, nnx.Param) and variable.ndim > 1]

    for node in (node for _, graph in module._methods for node in graph.walk()):
        op = node.op.removesuffix("_cell")
        if op in CELLS:
            matrices = weights(node)
            count = 2 if op != node.op else len(matrices) // (node.args[4] * (1 + node.args[7]))
            for start in range(0, len(matrices), count) if count > 1 else ():
                inputs, hidden, *projection = matrices[start : start + count]
                yield from (*_recurrent(inputs, hidden, 0), *(Kernel(matrix, 0) for matrix in projection))
        elif op in ("ragged.gru", "ragged.lstm"):
            inputs, hidden = (follow(module, arg.path) if isinstance(arg, Member) else None for arg in node.args[-3:-1])
            yield from () if hidden is None else _recurrent(inputs, hidden, is_packed=op == "ragged.gru")
        elif op in ("linear", "fusedops.affine") or op.lstrip("_").startswith("conv"):
            is_transposed = "transpose" in op or (op.endswith("convolution") and node.args[6] is True)
            yield from (Kernel(matrix, int(is_transposed or "affine" in op)) for matrix in weights(node)[:1])
