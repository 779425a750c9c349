"""Layers with a low-rank adapter. Each keeps its weights and their paths, and gains `lora_a` and `lora_b`."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from converters.interface import GraphModule
from converters.layers import Embed, PaddedConv
from converters.watching import change_class
from fusedops.kernels.linear import project

SUFFIX = "_lora"
PRODUCTS = {"linear": True, "fusedops.affine": False}
"""The graph operators that can have a `LowRank`, and whether each takes its weight transposed."""


class Adapted(nnx.Module):
    """Computes what the layer would with the weight `weight + lora_alpha / rank * lora_a @ lora_b`.

    It never builds that sum, whose gradient would be as large as the weight. The input goes through a narrow twin of
    the layer, with `lora_a` as its weight, and then through `lora_b`.
    """

    plain_class: ClassVar[type]
    lora_a: nnx.LoRAParam
    """Shaped as the weight, but with `rank` outputs."""
    lora_b: nnx.LoRAParam
    """`[rank, outputs]`."""
    lora_alpha: float

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        y = self.plain_class.__call__(self, inputs, *args, **kwargs)
        return y + _widen(self, self._narrow_twin()(_dropped(self, inputs))).astype(y.dtype)

    def _narrow_twin(self) -> Any:
        rank = self.lora_b.shape[0]
        twin: Any = object.__new__(self.plain_class)
        vars(twin).update(vars(self), bias=None, use_bias=False)
        vars(twin).update(out_features=rank, features=rank, kernel_shape=self.lora_a.shape)
        vars(twin)[Site.of_layer(self).name] = self.lora_a
        return twin


class AdaptedLinear(Adapted, nnx.Linear):
    plain_class = nnx.Linear


class AdaptedConv(Adapted, nnx.Conv):
    plain_class = nnx.Conv


class AdaptedPaddedConv(Adapted, PaddedConv):
    plain_class = PaddedConv


class AdaptedFlaxEmbed(Adapted, nnx.Embed):
    plain_class: ClassVar[type] = nnx.Embed

    def attend(self, query: Array, *args: Any, **kwargs: Any) -> Array:
        """A model that uses its embedding as its output layer must see the adapter there too."""
        y = super().attend(query, *args, **kwargs)
        narrow = query @ _scaled_b(self).T.astype(y.dtype)
        return y + self._narrow_twin().attend(narrow, *args, **kwargs).astype(y.dtype)


class AdaptedEmbed(AdaptedFlaxEmbed, Embed):
    plain_class = Embed


ADAPTED_CLASSES = {
    cls.plain_class: cls for cls in (AdaptedLinear, AdaptedConv, AdaptedPaddedConv, AdaptedFlaxEmbed, AdaptedEmbed)
}


class LowRank(nnx.Module):
    """The adapter of a weight that a graph multiplies by, and no layer holds, such as that of GPT-2's `Conv1D`.

    It lies beside the weight, with `_lora` added to the weight's name. The executor adds its result to the product.
    """

    def __init__(self, lora_a: nnx.LoRAParam, lora_b: nnx.LoRAParam, lora_alpha: float, transposed: bool) -> None:
        self.lora_a, self.lora_b, self.lora_alpha = lora_a, lora_b, lora_alpha
        self.transposed = transposed

    def __call__(self, x: Array, dtype: Any = None) -> Array:
        dtype = dtype or jnp.result_type(x, self.lora_a.dtype)
        return _widen(self, project(_dropped(self, x).astype(dtype), self.lora_a[...].astype(dtype), None))


def _dropped(adapter: Adapted | LowRank, x: Array) -> Array:
    """An adapter that came from PEFT may have dropout on its input."""
    dropout = getattr(adapter, "lora_dropout", None)
    return x if dropout is None else dropout(x)


def _scaled_b(adapter: Adapted | LowRank) -> Array:
    rank = adapter.lora_b.shape[0]
    return adapter.lora_alpha / rank * adapter.lora_b[...]


def _widen(adapter: Adapted | LowRank, narrow: Array) -> Array:
    return project(narrow, _scaled_b(adapter).astype(narrow.dtype), getattr(adapter, "precision", None))


class Site(NamedTuple):
    """Where a weight lies: in a layer, or directly in a converted module."""

    owner: Any
    name: str
    transposed: bool = False
    """It has its outputs on the first axis, as in PyTorch."""

    @classmethod
    def of_layer(cls, layer: Any) -> "Site":
        return cls(layer, "embedding" if isinstance(layer, nnx.Embed) else "kernel")

    @property
    def weight(self) -> nnx.Param:
        return getattr(self.owner, self.name)


def attach(site: Site, a: nnx.LoRAParam, b: nnx.LoRAParam, alpha: float, dropout: nnx.Dropout | None = None) -> None:
    adapter = site.owner
    if isinstance(site.owner, GraphModule):
        adapter = LowRank(a, b, alpha, site.transposed)
        # A `Model`'s own `__setattr__` would warn that no graph calls it.
        nnx.Pytree.__setattr__(site.owner, f"{site.name}{SUFFIX}", adapter)
    else:
        change_class(adapter, ADAPTED_CLASSES[type(adapter)])
        adapter.lora_a, adapter.lora_b, adapter.lora_alpha = a, b, alpha
    if dropout is not None:
        adapter.lora_dropout = dropout


def low_rank_of(owner: Any, name: str) -> LowRank | None:
    found = getattr(owner, "__dict__", {}).get(f"{name}{SUFFIX}")
    return found if isinstance(found, LowRank) else None
