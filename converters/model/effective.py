"""The weight that a layer computes with, for a graph that reads it without calling the layer."""

from flax import nnx
from jaxtyping import Array

from converters.common.trees import Path, follow
from converters.layers.wrappers import effective_weight


def weight_at(module: nnx.Module, path: Path) -> tuple[nnx.Variable, Array]:
    """The Variable at `path`, and its value with whatever its layer adds to it."""
    layer, name = follow(module, path[:-1]), path[-1]
    # Flax's own two ways to adapt a linear layer.
    lora = layer.lora if isinstance(layer, nnx.LoRALinear) else None
    if type(layer) is nnx.LoRA and isinstance(layer.base_module, nnx.Linear):
        lora, layer = layer, layer.base_module

    variable = follow(layer, (name,))
    value = effective_weight(layer, name)
    if lora is not None and name == "kernel":
        value = value + lora.lora_a[...] @ lora.lora_b[...]
    return variable, value
