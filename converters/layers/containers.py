"""What written source holds its layers in, so that its weights have the paths that they have in the converted model."""

from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import Any

import jax.numpy as jnp
from flax import nnx

from converters.common.ties import Lender, Tie, set_ties, ties_of
from converters.common.trees import follow
from fusedops.batchnorm import Normalization


def channel_axis_of(layer: Any) -> int | None:
    """For a layer that takes its channels last: the axis on which PyTorch's has them."""
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        return -len(layer.kernel_size) - 1
    if isinstance(layer, Normalization | nnx.BatchNorm | nnx.GroupNorm | nnx.InstanceNorm):
        return 1
    return None


class ModuleList(nnx.Module, MutableSequence):
    """A list like `nnx.List`, whose items have the paths "0", "1" and so on, and not 0 and 1.

    Given a dict, it keeps the names in that until the list is changed.
    """

    def __init__(self, layers: Iterable[Any] | Mapping[str, Any] = ()) -> None:
        self._names: tuple[str, ...] = ()
        self._fill(layers)

    def _fill(self, layers: Iterable[Any] | Mapping[str, Any]) -> None:
        named = dict(layers) if isinstance(layers, Mapping) else {str(i): layer for i, layer in enumerate(layers)}
        for name in self._names:
            delattr(self, name)
        for name, layer in named.items():
            self._store(name, layer)
        self._names = tuple(named)

    def _store(self, name: str, layer: Any) -> None:
        setattr(self, name, nnx.data(layer) if isinstance(layer, nnx.Pytree | nnx.Variable) else nnx.static(layer))

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, index: Any) -> Any:
        return getattr(self, index) if isinstance(index, str) else list(self)[index]

    def __setitem__(self, index: Any, layer: Any) -> None:
        if isinstance(index, slice):
            layers = list(self)
            layers[index] = layer
            self._fill(layers)
        else:
            self._store(self._names[index], layer)

    def __delitem__(self, index: Any) -> None:
        layers = list(self)
        del layers[index]
        self._fill(layers)

    def insert(self, index: int, layer: Any) -> None:
        self[index:index] = [layer]


class Sequential(ModuleList):
    """Calls its layers in order. Unlike `nnx.Sequential`, it adds no "layers" to their paths.

    Args:
      *layers: modules and functions, or one dict of them.
      channels_first: whether the input has its channels on axis 1. They are then moved to the end for each convolution
        and each batch, group or instance norm.
    """

    def __init__(self, *layers: Any, channels_first: bool = False) -> None:
        super().__init__(layers[0] if len(layers) == 1 and isinstance(layers[0], dict) else layers)
        self.channels_first = channels_first

    def __call__(self, input: Any) -> Any:
        x = input
        for layer in self:
            axis = channel_axis_of(layer) if self.channels_first else None
            x = layer(x) if axis is None else jnp.moveaxis(layer(jnp.moveaxis(x, axis, -1)), -1, axis)
        return x


class TiedModule(Lender):
    """An `nnx.Module` in which a shared weight is listed under the layer that owns it.

    NNX would list it under the path that comes first in the alphabet, such as `lm_head` for an embedding.
    """

    def tie(self, path: str, *, to: str) -> None:
        """Makes the `Embed`, `TiedLinear` or `TiedModule` that has a weight at `path` use the one at `to` instead."""
        owner, borrower = tuple(to.split(".")), tuple(path.split("."))
        setattr(follow(self, borrower[:-1]), borrower[-1], follow(self, owner))
        set_ties(self, (*ties_of(self), Tie(owner, borrower)))
