"""Layers that round their input and their weights, and otherwise are what they were."""

import functools
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from converters.int8.kernels import kernels_of
from converters.layers.wrappers import Wrapper, add_wrapper, remove_wrapper, stand_in
from converters.ops.quantized import round_activation
from converters.ops.rounding import straight_through
from fusedops.quant import scale_of
from fusedops.ragged import Ragged


class InputRange(nnx.Variable):
    """The smallest and the largest input that rounding keeps. It is no `Param`, so training leaves it alone."""


class IntegerRange(InputRange):
    """The range of a tensor that an integer kernel reads or writes. If it is signed, it reaches down to -128."""


class Rounded(Wrapper):
    """Rounds a layer's input and its weights, for each call."""

    name_prefix = "Int8"
    input_range: InputRange | None
    """None in a quantised source, whose own operators round the input."""

    def __call__(self, x: Array | Ragged, *args: Any, **kwargs: Any) -> Any:
        weights = {id(each.variable): nnx.Param(each.round(each.variable[...])) for each in kernels_of(self)}
        if isinstance(self.input_range, IntegerRange) and (bias := getattr(self, "bias", None)) is not None:
            weights[id(bias)] = nnx.Param(self.round_bias(bias[...]))
        return stand_in(self, weights).call_in_float(self._round_input(x), *args, **kwargs)

    def call_in_float(self, x: Array | Ragged, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(x, *args, **kwargs)

    @property
    def float_class(self) -> type:
        return self.inner_class

    def round_bias(self, bias: Array) -> Array:
        """An integer kernel adds the bias to its sums, so that has the step of a weight times that of an input."""
        if not (isinstance(self.input_range, IntegerRange) and isinstance(self, nnx.Linear | nnx.Conv)):
            return bias
        ends, (kernel,) = self.input_range[...], kernels_of(self)
        per_unit = scale_of(ends) * jnp.where(ends[0] >= 0, 255, 127) * kernel.scales() * 127
        rounded = jnp.round(bias * per_unit) / per_unit
        return straight_through(jnp.where(jnp.isfinite(rounded), rounded, bias).astype(bias.dtype), bias)

    def _round_input(self, x: Array | Ragged) -> Array | Ragged:
        if self.input_range is None:
            return x
        full_range = isinstance(self.input_range, IntegerRange)
        round_values = functools.partial(round_activation, ends=self.input_range[...], full_range=full_range)
        return Ragged(round_values(x.values), x.lengths) if isinstance(x, Ragged) else round_values(x)


def make_rounded(layer: nnx.Module, input_range: InputRange | None) -> None:
    add_wrapper(layer, Rounded)
    layer.input_range = nnx.data(input_range)  # type: ignore[attr-defined]


def make_float(layer: Rounded) -> None:
    del layer.input_range
    remove_wrapper(layer)
