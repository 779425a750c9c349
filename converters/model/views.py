"""What `nnx.view(model, use_adapters=False)` does to weights. Our own adapters have a switch instead."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from converters.layers import Buffer
from converters.layers.qwix_weights import is_boxed
from converters.model.interface import GraphModule

_ORIGINAL = "_without_adapters"
"""Ends the name of a weight's original, if an adapter came with a trained copy of that weight."""
_SET_ASIDE = "_with_adapters"
"""In a view, ends the name of the weight that the model itself uses."""


def keep_original(layer: nnx.Module, name: str, value: Array) -> None:
    _store(layer, name + _ORIGINAL, Buffer(value, origin=None))


def drop_alternatives(layer: nnx.Module) -> None:
    """Leaves only the weights that it uses now."""
    for name in [name for name in vars(layer) if name.endswith((_ORIGINAL, _SET_ASIDE))]:
        delattr(layer, name)


def switch_weights(view: GraphModule, use_adapters: bool) -> None:
    """For a module and its layers, which are copies that share the model's Variables."""
    for layer in _with_layers(view):
        for name, member in list(vars(layer).items()):
            if use_adapters and name.endswith(_SET_ASIDE):
                _store(layer, name.removesuffix(_SET_ASIDE), member)
                delattr(layer, name)
            elif not use_adapters and (original := _original(layer, name)) is not None:
                _store(layer, name + _SET_ASIDE, member)
                _store(layer, name, nnx.Param(original) if is_boxed(member) else member.replace(original))


def _original(layer: Any, name: str) -> Array | None:
    """What takes the place of a member that is yet to be switched."""
    if name + _SET_ASIDE in vars(layer):
        return None
    weight = vars(layer)[name]
    if name.endswith("lora_b") and isinstance(weight, nnx.LoRAParam) and "use_adapters" not in vars(layer):
        return jnp.zeros_like(weight[...])  # a factor of Qwix or of `nnx.LoRA`
    original = vars(layer).get(name + _ORIGINAL)
    # A weight that has been resized since has no original.
    return original[...].astype(weight.dtype) if original is not None and original.shape == weight.shape else None


def _with_layers(module: nnx.Module) -> Iterator[nnx.Module]:
    yield module
    for child in list(vars(module).values()):
        if isinstance(child, nnx.Module) and not isinstance(child, GraphModule):
            yield from _with_layers(child)


def _store(layer: nnx.Module, name: str, variable: nnx.Variable) -> None:
    nnx.Pytree.__setattr__(layer, name, variable)
