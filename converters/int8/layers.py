"""Layers that round their input and their weights, and otherwise are what they were."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from converters.int8.kernels import kernels_of
from fusedops.quant import fake_quantize, scale_of
from fusedops.ragged import Ragged


class InputRange(nnx.Variable):
    """The smallest and the largest input that calibration saw. It is no `Param`, so training leaves it alone."""


class Rounded(nnx.Module):
    float_class: ClassVar[type]
    input_range: InputRange
    watcher: Callable[..., Any] | None = None
    """Takes the layer's calls while it is being measured."""

    def __call__(self, x: Array | Ragged, *args: Any, **kwargs: Any) -> Any:
        return (self.watcher or Rounded.call_rounded)(self, x, *args, **kwargs)

    def call_in_float(self, x: Array | Ragged, *args: Any, **kwargs: Any) -> Any:
        return self.float_class.__call__(self, x, *args, **kwargs)

    def call_rounded(self, x: Array | Ragged, *args: Any, **kwargs: Any) -> Any:
        ends = self.input_range[...]
        values = fake_quantize(x.values if isinstance(x, Ragged) else x, scale_of(ends), unsigned=ends[0] >= 0)
        rounded = {id(k.variable): fake_quantize(k.variable[...], k.spread_scales()) for k in kernels_of(self)}
        x = Ragged(values, x.lengths) if isinstance(x, Ragged) else values
        return _with_values(self, rounded).call_in_float(x, *args, **kwargs)


@functools.cache
def rounded_class(cls: type) -> type:
    return type(cls)(f"Int8{cls.__name__}", (Rounded, cls), {"float_class": cls})


def make_rounded(layer: nnx.Module, low: float, high: float) -> None:
    """In place, so that the layer keeps its paths and its ties."""
    object.__setattr__(layer, "__class__", rounded_class(getattr(layer, "float_class", type(layer))))
    layer.input_range = InputRange(jnp.array([low, high], jnp.float32), origin=None)  # type: ignore[attr-defined]


def make_float(layer: Rounded) -> None:
    del layer.input_range
    object.__setattr__(layer, "__class__", layer.float_class)


def _with_values(node: Any, values: Mapping[int, jax.Array]) -> Any:
    """A stand-in for one call. It shares every other Variable, so its random stream advances the real one."""
    if isinstance(node, nnx.List):
        return [_with_values(item, values) for item in node]
    if not isinstance(node, nnx.Module):
        return nnx.Param(values[id(node)]) if id(node) in values else node
    twin = object.__new__(type(node))
    vars(twin).update({name: _with_values(member, values) for name, member in vars(node).items()})
    return twin
