"""Layers with a low-rank adapter. Each keeps its weights and their paths, and gains `lora_a` and `lora_b`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from converters.layers import Embed, PaddedConv, TiedLinear
from converters.layers.wrappers import Wrapper, add_wrapper, remove_wrapper, stand_in
from fusedops import Conv, Linear
from fusedops.kernels.linear import project

ADAPTABLE = (nnx.Linear, Linear, nnx.Conv, Conv, PaddedConv, nnx.Embed, Embed)
"""Without their subclasses, whose results need not be linear in the weight."""


class Site(NamedTuple):
    """Where a weight lies: in a layer, or directly in a converted module."""

    owner: Any
    name: str
    transposed: bool = False
    """It has its outputs on the first axis, as in PyTorch."""

    @classmethod
    def of_layer(cls, layer: Any) -> "Site":
        if isinstance(layer, TiedLinear):
            return cls(layer, "weight", transposed=True)
        return cls(layer, "embedding" if isinstance(layer, nnx.Embed) else "kernel")

    @property
    def weight(self) -> nnx.Param:
        return getattr(self.owner, self.name)


class Factors(nnx.Module):
    """They stand for the update `lora_alpha / rank * lora_a @ lora_b` to a weight."""

    lora_a: nnx.LoRAParam
    """Shaped as the weight, but with `rank` outputs."""
    lora_b: nnx.LoRAParam
    """`[rank, outputs]`."""
    lora_alpha: float

    def _dropped(self, x: Array) -> Array:
        """An adapter that came from PEFT may have dropout on its input."""
        dropout = getattr(self, "lora_dropout", None)
        return x if dropout is None else dropout(x)

    def _scaled_b(self) -> Array:
        rank = self.lora_b.shape[0]
        return self.lora_alpha / rank * self.lora_b[...]

    def _updated(self, y: Array, narrow: Array) -> Array:
        """`y` plus the update, of which `narrow` is the first product."""
        b = self._scaled_b().astype(narrow.dtype)
        return project(narrow, b, getattr(self, "precision", None), onto=y).astype(y.dtype)


class Adapted(Factors, Wrapper):
    """Computes what the layer would with the update added to its weight.

    It never builds that sum, whose gradient would be as large as the weight. The input goes through a narrow twin of
    the layer, with `lora_a` as its weight, and then through `lora_b`.
    """

    name_prefix = "Adapted"

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        y = self._inner().__call__(inputs, *args, **kwargs)
        return self._updated(y, self._narrow_twin().__call__(self._dropped(inputs)))

    def attend(self, query: Array, *args: Any, **kwargs: Any) -> Array:
        """A model that uses its embedding as its output layer must see the adapter there too."""
        y = self._inner().attend(query, *args, **kwargs)
        narrow = query @ self._scaled_b().T.astype(y.dtype)
        return y + self._narrow_twin().attend(narrow, *args, **kwargs).astype(y.dtype)

    def effective_weight(self, variable: nnx.Variable) -> Array:
        site = Site.of_layer(self)
        if variable is not site.weight:
            return super().effective_weight(variable)
        return merged_weight(site, self.lora_a, self.lora_b, self.lora_alpha)

    def _inner(self, **changes: Any) -> Any:
        """The layer without its adapter, and with these attributes changed."""
        layer = stand_in(self, {})
        vars(layer).update(changes)
        return super(Adapted, layer)

    def _narrow_twin(self) -> Any:
        rank = self.lora_b.shape[0]
        sizes = {"out_features": rank, "features": rank, "kernel_shape": self.lora_a.shape}
        return self._inner(**{Site.of_layer(self).name: self.lora_a}, **sizes, bias=None, use_bias=False)


def adapt(layer: Any, a: nnx.LoRAParam, b: nnx.LoRAParam, alpha: float) -> None:
    add_wrapper(layer, Adapted)
    layer.lora_a, layer.lora_b, layer.lora_alpha = a, b, alpha


def remove_adapter(layer: Adapted) -> None:
    for name in ("lora_a", "lora_b", "lora_alpha", "lora_dropout"):
        if name in vars(layer):
            delattr(layer, name)
    remove_wrapper(layer)


def merged_weight(site: Site, a: nnx.Variable, b: nnx.Variable, alpha: float) -> Array:
    """The adapted weight, in the wider of its own dtype and that of the factors."""
    weight, rank = site.weight.get_value(), b.shape[-2]
    layout = jax.typeof(weight).sharding
    sharding = layout if any(layout.spec) else None  # only explicit axes show in a type
    # The leading axes are a convolution's window, or those of a stack of layers from `nnx.vmap`.
    subscripts = "ir,ro->oi" if site.transposed else "...ir,...ro->...io"
    spread_b = jnp.expand_dims(b[...], range(b.ndim - 2, a.ndim - 2))
    update = jnp.einsum(subscripts, a[...], spread_b, precision="highest", out_sharding=sharding)
    return weight + alpha / rank * update
