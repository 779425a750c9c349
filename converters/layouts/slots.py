"""The vocabulary of the layout table: which Variables a source tensor fills, and how its axes lie."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a source tensor lies, as steps from the Flax array. They are data, so they can be taken either way."""

    flip: tuple[int, ...] = ()
    """First, these axes are reversed."""
    axes: tuple[int, ...] | None = None
    """Then the array is transposed so."""
    shape: tuple[int, ...] | None = None
    """Last, it is reshaped to this."""
    is_complex: bool = False
    """Before all those steps, the real and the imaginary parts along the last axis are joined into complex numbers."""

    def _transposed(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self.axes is None else tuple(shape[axis] for axis in self.axes)

    def source_shape(self, flax_shape: tuple[int, ...]) -> tuple[int, ...]:
        flax_shape = flax_shape[:-1] if self.is_complex else flax_shape
        return self._transposed(flax_shape) if self.shape is None else self.shape

    def to_flax(self, tensor: Any, flax_shape: tuple[int, ...]) -> Any:
        tensor = tensor.reshape(self._transposed(flax_shape[:-1] if self.is_complex else flax_shape))
        tensor = tensor if self.axes is None else tensor.transpose(np.argsort(self.axes))
        tensor = np.flip(tensor, self.flip) if self.flip else tensor
        return as_pairs(tensor) if self.is_complex else tensor

    def to_source(self, array: Any) -> Any:
        """The way back, for a NumPy or a JAX array."""
        array = _from_pairs(array) if self.is_complex else array
        array = array[*(slice(None, None, -1 if axis in self.flip else 1) for axis in range(array.ndim)), ...]
        array = array if self.axes is None else array.transpose(self.axes)
        return array if self.shape is None else array.reshape(self.shape)


SAME = Layout()
TRANSPOSED = Layout(axes=(1, 0))
PAIRS = Layout(is_complex=True)


def as_pairs(array: Any) -> Any:
    """The real and the imaginary parts of a NumPy or a JAX array, along a new last axis."""
    return array.__array_namespace__().stack([array.real, array.imag], axis=-1)


def _from_pairs(pairs: Any) -> Any:
    if isinstance(pairs, jax.Array):
        return jax.lax.complex(pairs[..., 0], pairs[..., 1])
    return np.ascontiguousarray(pairs).view(np.result_type(pairs.dtype, np.complex64))[..., 0]


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """One source tensor, and the Variables that it fills. Several Variables lie end to end along its first axis."""

    name: str
    variables: tuple[nnx.Variable, ...]
    layout: Layout = SAME
    aliases: tuple[str, ...] = ()
    """Other names under which the source stores the same tensor, instead or as well."""
    twins: tuple[str, ...] = ()
    """Those of the aliases that the source's own state dict has as well."""
    optional: bool = False
    output_axis: int = 0
    """The source tensor's axis of output features, which spectral norm keeps apart."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the source tensor must have."""
        shape = self.layout.source_shape(_shape_of(self.variables[0]))
        return (shape[0] * len(self.variables), *shape[1:]) if shape else ()

    def unpack(self, tensor: np.ndarray) -> list[tuple[nnx.Variable, np.ndarray]]:
        parts = np.split(tensor, len(self.variables)) if tensor.ndim else [tensor]
        return [(v, self.layout.to_flax(part, _shape_of(v))) for v, part in zip(self.variables, parts, strict=True)]

    def under(self, prefix: str) -> "Slot":
        aliases, twins = (tuple(prefix + name for name in names) for names in (self.aliases, self.twins))
        return dataclasses.replace(self, name=prefix + self.name, aliases=aliases, twins=twins)


def _shape_of(variable: nnx.Variable) -> tuple[int, ...]:
    return np.shape(variable.get_value())
