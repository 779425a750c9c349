"""Layers with a low-rank adapter. Each keeps its weights and their paths, and gains `lora_a` and `lora_b`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from converters.layers import Embed, PaddedConv, TiedLinear
from converters.layers.qwix_weights import value_of
from converters.layers.wrappers import Wrapper, add_wrapper, remove_wrapper, stand_in
from converters.model.sites import Site
from fusedops import Conv, Linear
from fusedops.kernels.interception import hidden
from fusedops.kernels.linear import project

ADAPTABLE = (nnx.Linear, Linear, nnx.Conv, Conv, PaddedConv, nnx.Embed, Embed, TiedLinear)
"""Without their subclasses, whose results need not be linear in the weight."""


class Adapter(NamedTuple):
    """The update `alpha / rank * a @ b` to the weight at `site`."""

    site: Site
    a: nnx.Variable
    b: nnx.Variable
    alpha: float
    dropout: float = 0.0
    magnitude: nnx.Variable | None = None
    """DoRA scales the updated weight so that each output has this norm."""
    is_used: bool = True

    @property
    def rank(self) -> int:
        return self.b.shape[-2]

    @hidden()
    def updated(self, weight: Array) -> Array:
        """In at least float32, since half precision would round most of a small update away."""
        layout = jax.typeof(weight).sharding
        sharding = layout if any(layout.spec) else None  # only explicit axes show in a type
        # The leading axes are a convolution's window, the experts, or those of a stack of layers from `nnx.vmap`.
        subscripts = "...ir,...ro->...oi" if self.site.transposed else "...ir,...ro->...io"
        a = self.a[...].astype(jnp.promote_types(self.a.dtype, jnp.float32))
        spread_b = jnp.expand_dims(self.b[...], range(self.b.ndim - 2, a.ndim - 2))
        update = jnp.einsum(subscripts, a, spread_b, precision="highest", out_sharding=sharding)
        return weight + self.alpha / self.rank * update

    def gain(self, weight: Array) -> Array:
        """DoRA's factor for each output. As in its paper, the norm counts as a constant."""
        assert self.magnitude is not None
        updated = jax.lax.stop_gradient(self.updated(weight))
        updated = updated.T if self.site.transposed else updated
        return self.magnitude[...] / jnp.sqrt(jnp.square(updated).sum(range(weight.ndim - 1)))

    def merged(self, weight: Array) -> Array:
        if not self.is_used:
            return weight
        if self.magnitude is None:
            return self.updated(weight)
        gain = jax.lax.broadcast_to_rank(self.gain(weight), weight.ndim)
        return self.updated(weight) * (gain.T if self.site.transposed else gain)


class Factors(nnx.Module):
    """Holds an `Adapter`. It may also have a `lora_dropout` for its input, and DoRA's `lora_magnitude`."""

    lora_a: nnx.LoRAParam
    """Shaped as the weight, but with `rank` outputs."""
    lora_b: nnx.LoRAParam
    """`[rank, outputs]`, or one such matrix for each expert."""
    lora_alpha: float
    use_adapters: bool

    def set_view(self, use_adapters: bool | None = None) -> None:
        """Called by `nnx.view`.

        Args:
          use_adapters: if False, the layer computes what it would without its adapter.
        """
        if use_adapters is not None:
            self.use_adapters = use_adapters

    def adapter_of(self, site: Site) -> Adapter:
        rate = self.lora_dropout.rate if hasattr(self, "lora_dropout") else 0.0
        magnitude = getattr(self, "lora_magnitude", None)
        return Adapter(site, self.lora_a, self.lora_b, self.lora_alpha, rate, magnitude, self.use_adapters)

    def _dropped(self, x: Array) -> Array:
        dropout = getattr(self, "lora_dropout", None)
        return x if dropout is None else dropout(x)

    def _scaled_b(self) -> Array:
        rank = self.lora_b.shape[-2]
        return self.lora_alpha / rank * self.lora_b[...]

    def _updated(self, y: Array, narrow: Array) -> Array:
        """`y` plus the update, of which `narrow` is the first product."""
        b = self._scaled_b().astype(narrow.dtype)
        return project(narrow, b, getattr(self, "precision", None), onto=y).astype(y.dtype)

    def _decomposed(self, y: Array, narrow: Array, product: Array, gain: Array) -> Array:
        """DoRA's result. `product` is that of the weight and the input after dropout, which `y` has not seen."""
        product = product.astype(jnp.result_type(product, gain))
        scaled = jax.lax.broadcast_to_rank(gain, y.ndim) * self._updated(product, narrow)
        return (y + (scaled - product)).astype(y.dtype)


class Adapted(Factors, Wrapper):
    """Computes what the layer would with the update added to its weight.

    It never builds that sum, whose gradient would be as large as the weight. The input goes through a narrow twin of
    the layer, with `lora_a` as its weight, and then through `lora_b`.
    """

    name_prefix = "Adapted"

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        y = self._inner().__call__(inputs, *args, **kwargs)
        if not self.use_adapters:
            return y
        x = self._dropped(inputs)
        if isinstance(self, TiedLinear):
            return self._attended(y, x, self._narrow_twin().__call__)
        with hidden():  # Qwix would quantise `lora_a`
            narrow = self._narrow_twin().__call__(x)
        if not hasattr(self, "lora_magnitude"):
            return self._updated(y, narrow)
        site = Site.of_layer(self)
        product = self._inner(bias=None, use_bias=False).__call__(x)  # without dropout, XLA computes it only once
        return self._decomposed(y, narrow, product, self.adapter_of(site).gain(value_of(site.weight)))

    def attend(self, query: Array, *args: Any, **kwargs: Any) -> Array:
        """A model that uses its embedding as its output layer must see the adapter there too."""
        y = self._inner().attend(query, *args, **kwargs)
        if not self.use_adapters:
            return y
        return self._attended(y, query, lambda narrow: self._narrow_twin().attend(narrow, *args, **kwargs))

    def effective_weight(self, variable: nnx.Variable) -> Array:
        site, weight = Site.of_layer(self), super().effective_weight(variable)
        return self.adapter_of(site).merged(weight) if variable is site.weight else weight

    def _attended(self, y: Array, query: Array, attend: Callable[[Array], Array]) -> Array:
        """A product with a table's transpose meets the factors in the other order."""
        narrow = project(query.astype(y.dtype), self._scaled_b().astype(y.dtype), None, is_transposed=True)
        return y + attend(narrow).astype(y.dtype)

    def _inner(self, **changes: Any) -> Any:
        """The layer without its adapter, and with these attributes changed."""
        layer = stand_in(self, {}) if changes or "__captures__" in vars(self) else self  # Qwix may change it
        vars(layer).update(changes)
        return super(Adapted, layer)

    def _narrow_twin(self) -> Any:
        rank = self.lora_b.shape[0]
        sizes = {"out_features": rank, "features": rank, "kernel_shape": self.lora_a.shape}
        return self._inner(**{Site.of_layer(self).name: self.lora_a}, **sizes, bias=None, use_bias=False)


def adapt(layer: Any, a: nnx.Variable, b: nnx.Variable, alpha: float) -> None:
    add_wrapper(layer, Adapted)
    layer.lora_a, layer.lora_b, layer.lora_alpha, layer.use_adapters = a, b, alpha, True


def remove_adapter(layer: Adapted) -> None:
    for name in ("lora_a", "lora_b", "lora_alpha", "lora_dropout", "lora_magnitude", "use_adapters"):
        if name in vars(layer):
            delattr(layer, name)
    remove_wrapper(layer)
