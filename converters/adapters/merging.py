"""Folds adapters into the weights that they adapt. Flax's own `nnx.LoRA` and `nnx.LoRALinear` count as adapters too.

So do those of Qwix, whose quantised weights become floats.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jaxtyping import Array

from converters.adapters.from_qwix import has_qwix, qwix_adapters, remove_qwix, unbox_weights
from converters.adapters.layers import Adapted, Adapter, remove_adapter
from converters.adapters.loose import loose_adapters_of, remove_loose_adapters
from converters.adapters.uses import is_idle
from converters.common.errors import ConversionError, printable
from converters.common.lazy import LazyArray, computed
from converters.common.trees import walk
from converters.layers.wrappers import change_class
from converters.model.sites import Site
from converters.model.views import drop_alternatives
from fusedops import Linear

Module = TypeVar("Module", bound=nnx.Module)


def _adapters_of(node: Any) -> dict[str, Adapter]:
    """A module's own, each by the path from it to the weight."""
    if isinstance(node, Adapted):
        site = Site.of_layer(node)
        return {site.name: node.adapter_of(site)}
    if isinstance(node, nnx.LoRALinear):
        return {"kernel": _unscaled(node, node.lora)}
    if _wraps_linear(node):
        return {"base_module.kernel": _unscaled(node.base_module, node)}
    return {name: each.adapter_of(Site(node, name, each.transposed)) for name, each in loose_adapters_of(node).items()}


def _unscaled(layer: nnx.Linear, lora: nnx.LoRA) -> Adapter:
    return Adapter(Site.of_layer(layer), lora.lora_a, lora.lora_b, alpha=lora.lora_b.shape[-2])


def _wraps_linear(node: Any) -> bool:
    return type(node) is nnx.LoRA and type(node.base_module) in (nnx.Linear, Linear)


def adapters_in(module: nnx.Module) -> dict[str, Adapter]:
    """By the path of the weight. It raises for a hand-placed adapter that cannot be folded into one."""
    found = dict(qwix_adapters(module))
    for prefix, node in walk(module):
        found |= {prefix + path: adapter for path, adapter in _adapters_of(node).items()}
        if isinstance(node, nnx.LoRA) and node.base_module is not None and not _wraps_linear(node):
            raise ConversionError(
                printable(
                    f"The {type(node).__name__} at {prefix.removesuffix('.')!r} wraps a "
                    f"{type(node.base_module).__name__}, and cannot be merged into its weights. Use `add_lora`, or "
                    "put a plain `nnx.LoRA` around an `nnx.Linear`."
                )
            )
    return found


def merge_lora(model: nnx.Module, *, dtype: Dtype | None = None) -> None:
    """Adds each LoRA adapter to its weight and removes the adapter, in place. The outputs do not change.

    You do not need to call this before an export, which merges a copy of the model. An `nnx.LoRA` that you put around a
    linear layer yourself is merged too. A model from Qwix becomes a plain one, with float weights.

    Args:
      model: a model with adapters.
      dtype: the dtype to round the merged weights to. By default a half-precision weight becomes float32, as its
        factors are, because its own dtype would round most of a small update away.

    Raises:
      ConversionError: if an adapter cannot be merged. The model is then unchanged.

    Examples:
      >>> model = nnx.Linear(4, 6, rngs=nnx.Rngs(0))
      >>> converters.add_lora(model, rank=2, rngs=nnx.Rngs(1))
      >>> converters.merge_lora(model)
      >>> list(nnx.state(model))
      ['bias', 'kernel']
    """
    if isinstance(model, nnx.LoRA) and model.base_module is not None:
        raise ConversionError("An `nnx.LoRA` cannot replace itself by its base. Pass the module that holds it.")
    _merge(model, dtype)


def with_merged_adapters(model: Module, *, lazily: bool = False) -> Module:
    """`model` itself if it has no adapters and nothing of Qwix, and otherwise a merged copy.

    With `lazily`, each merged weight is a `LazyArray`. That copy cannot run, but takes no memory.
    """
    if not (has_qwix(model) or adapters_in(model)):
        return model
    holder = nnx.List([nnx.clone(model)])
    _merge(holder, None, lazily)
    return holder[0]


def _merge(model: nnx.Module, dtype: Dtype | None, lazily: bool = False) -> None:
    adapters = adapters_in(model)
    _check_weights_are_private(model, adapters)
    unboxed = unbox_weights(model)
    for adapter in {id(adapter.site.weight): adapter for adapter in adapters.values() if adapter.is_used}.values():
        merged = _merged(adapter, dtype)
        adapter.site.weight.set_value(merged if lazily else merged.read())
    for weight, _ in () if lazily else unboxed:
        weight.set_value(computed(weight.get_value()).astype(dtype or weight.dtype))
    remove_loose_adapters(model)
    for _, node in list(walk(model)):
        _remove_adapter(node)
        if isinstance(node, nnx.Module):
            drop_alternatives(node)
            remove_qwix(node)


def _merged(adapter: Adapter, dtype: Dtype | None) -> LazyArray:
    original = adapter.site.weight.get_value()
    dtype = jnp.dtype(dtype or jnp.result_type(original.dtype, adapter.b.dtype, jnp.float32))

    def read() -> Array:
        weight = computed(original)
        merged, sharding = adapter.merged(weight).astype(dtype), getattr(weight, "sharding", None)  # a tracer has none
        return jax.device_put(merged, sharding) if isinstance(sharding, jax.sharding.NamedSharding) else merged

    return LazyArray(original.shape, dtype, read)


def _check_weights_are_private(model: nnx.Module, adapters: dict[str, Adapter]) -> None:
    """Merging into a weight would change every layer that shares it."""
    factors = {id(adapter.site.weight): adapter.b for adapter in adapters.values()}
    nodes = dict(walk(model))
    for prefix, node in nodes.items():
        path = prefix.removesuffix(".")
        if id(node) not in factors or is_idle(nodes.get(path.rpartition(".")[0] + ".")):
            continue
        if path not in adapters or adapters[path].b is not factors[id(node)]:
            message = f"{path!r} is shared with a layer that has an adapter, so merging that would change both."
            raise ConversionError(printable(message))


def _remove_adapter(node: Any) -> None:
    if isinstance(node, Adapted):
        remove_adapter(node)
    elif isinstance(node, nnx.LoRALinear):
        del node.lora
        change_class(node, nnx.Linear)
    elif isinstance(node, nnx.Pytree):  # `nnx.List` and `nnx.Dict` keep their items as attributes too
        for name, child in list(vars(node).items()):
            if _wraps_linear(child):
                vars(node)[name] = child.base_module
