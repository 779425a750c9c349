"""Notes where a new model holds the tensors of its program, so that layers can be matched once they are replaced."""

from collections.abc import Iterator
from typing import Any

from flax import nnx

from converters.common.trees import walk
from converters.export.paddle.windows import window_of
from converters.graph.provenance import SourceLayer
from converters.graph.variables import origin_of
from converters.model.interface import GraphModule, set_source, source_of
from fusedops.batchnorm import Normalization

_STOCK = nnx.Linear, nnx.Conv, nnx.ConvTranspose, nnx.Embed, nnx.LayerNorm, nnx.GroupNorm, nnx.InstanceNorm

_FIXED = """
    axis reduction_axes feature_axes input_dilation mask margins num_heads num_kv_heads head_dim add_zero_attn
    batch_first num_layers bidirectional reset_after activation activations reverse origin_mode peepholes proj_size
"""
"""The attributes of a layer that change its result, and that the way back cannot write into the program."""


def family_of(layer: Any) -> str:
    """Layers of one family can take each other's place."""
    if isinstance(layer, Normalization | nnx.BatchNorm):
        return "BatchNorm"
    cls = next((cls for cls in _STOCK if isinstance(layer, cls)), getattr(layer, "float_class", type(layer)))
    return cls.__name__


def fixed_settings(layer: Any) -> tuple[tuple[str, str], ...]:
    """Each value is text, so that it can be saved and shown."""
    return tuple((name, repr(vars(layer)[name])) for name in _FIXED.split() if name in vars(layer))


def own_variables(module: Any) -> Iterator[tuple[str, nnx.Variable]]:
    return ((name, member) for name, member in vars(module).items() if isinstance(member, nnx.Variable))


def remember_layers(model: GraphModule) -> None:
    source = source_of(model)
    if source is None or not source.program.data:
        return
    layers = []
    for prefix, module in walk(model):
        if isinstance(module, nnx.Module) and not isinstance(module, nnx.List):
            origins = tuple((name, origin) for name, each in own_variables(module) if (origin := origin_of(each)))
            layer = SourceLayer(prefix.removesuffix("."), family_of(module), fixed_settings(module), origins)
            if isinstance(module, nnx.Conv | nnx.ConvTranspose):
                layer = layer._replace(window=repr(window_of(module)), kernel_size=tuple(module.kernel_size))
            layers.append(layer)
    set_source(model, source.with_program(layers=tuple(layers)))
