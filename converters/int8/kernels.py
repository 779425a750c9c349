"""The weights that are rounded, and their scale for each output channel."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int8

from converters.common.trees import follow
from converters.graph.dataflow import argument, operator_of
from converters.graph.variables import Member, origin_of
from converters.layers import FluidGRU, FluidLSTM, TiedLinear
from converters.model.interface import GraphModule, graphs_of
from converters.ops.facts import Matrix
from fusedops.kernels.fluid import unpack_gru
from fusedops.mmdnn import GRNN
from fusedops.quant import fake_quantize, scale_of, to_int8
from fusedops.recurrent import Recurrent

LAYERS = nnx.Linear | nnx.Conv | nnx.ConvTranspose | Recurrent | FluidGRU | FluidLSTM | GRNN


class Kernel(NamedTuple):
    variable: nnx.Variable
    axis: int | None = -1
    """Of the output channels. None for the packed weight of Paddle's GRU."""
    partner: "Kernel | None" = None
    """A recurrent layer adds two products, so its input weight leaves room for the hidden one."""

    def _channels(self) -> Float[Array, "rest channels"]:
        weight = self.variable.get_value()
        if self.axis is None:
            return jnp.concatenate(unpack_gru(weight), 1)
        return jnp.moveaxis(weight, self.axis, -1).reshape(-1, weight.shape[self.axis])

    def scales(self) -> Float[Array, " channels"]:
        if (origin := origin_of(self.variable)) and origin.rounding:
            return jnp.asarray(origin.rounding.scales(origin.layout.to_source(self.variable.get_value())))
        return scale_of(jnp.concatenate([kernel._channels() for kernel in (self, self.partner) if kernel]), -1)[0]

    def spread_scales(self) -> Float[Array, "..."]:
        """Shaped to broadcast against the weight."""
        scales, shape = self.scales(), self.variable.shape
        if self.axis is None:
            parts = jnp.split(scales, [2 * shape[0]])
            return jnp.concatenate([jnp.tile(part, shape[0]) for part in parts]).reshape(shape)
        return jnp.moveaxis(scales.reshape(-1, *[1] * (len(shape) - 1)), 0, self.axis)

    def round(self, weight: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if (origin := origin_of(self.variable)) and origin.rounding:
            return origin.layout.to_flax(origin.rounding(origin.layout.to_source(weight)), weight.shape)
        return fake_quantize(weight, self.spread_scales())

    def integers(self) -> Int8[Array, "..."]:
        weight = self.variable.get_value()
        if (origin := origin_of(self.variable)) and origin.rounding:  # a source may also use -128
            return jnp.round(127 * self.spread_scales() * self.round(weight)).astype(jnp.int8)
        return to_int8(weight, self.spread_scales())


def _recurrent(inputs: nnx.Variable | None, hidden: nnx.Variable, is_packed: bool = False) -> list[Kernel]:
    partner = Kernel(hidden, None if is_packed else -1)
    return [partner] if inputs is None else [Kernel(inputs, -1, partner), partner]


def kernels_of(layer: Any) -> list[Kernel]:
    """Of one of `LAYERS`, or of a tied output layer, whose weight has scales though `quantize` does not round it."""
    match layer:
        case nnx.Linear() | nnx.Conv() | nnx.ConvTranspose():
            return [Kernel(layer.kernel, -2 if getattr(layer, "transpose_kernel", False) else -1)]
        case TiedLinear():
            return [Kernel(layer.weight, 0)]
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

    def kernel_for(matrix: Matrix | None) -> Kernel | None:
        if matrix is None or not isinstance(matrix.argument, Member):
            return None
        variable = follow(module, matrix.argument.path)
        if not isinstance(variable, nnx.Param) or variable.ndim < 2:
            return None
        return Kernel(variable, matrix.output_axis, kernel_for(matrix.partner))

    for graph in graphs_of(module).values():
        for node in graph.walk():
            if (operator := operator_of(node)) and operator.matrices:
                matrices = operator.matrices(functools.partial(argument, node))
                yield from filter(None, map(kernel_for, matrices))
