"""`quantize`, and `int8_weights` for its result."""

import collections
import difflib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int8

from converters.errors import ConversionError, printable
from converters.int8.folding import fold_batch_norms
from converters.int8.kernels import LAYERS, kernels_of
from converters.int8.layers import Rounded, make_float, make_rounded
from converters.int8.scales import joined_scales, source_of, weight_kernels
from converters.int8.watching import real_values, rounded_layers, watch
from converters.layouts import moved_layers, walk
from converters.model import Model
from fusedops.quant import to_int8


class Int8Weight(NamedTuple):
    """The float weight is `values / (127 * scales)`, with one scale for each output channel."""

    values: Int8[np.ndarray, "..."]
    scales: Float[np.ndarray, " channels"]


def quantize(model: Model, batches: Iterable[Any], *, exclude: str | Sequence[str] = ()) -> Model:
    """Returns a copy of `model` that rounds as int8 would, and trains through the rounding.

    Linear, convolution and recurrent layers, and the projections of attention, round their weights per channel and
    their inputs per tensor. Batch norms are folded into them first where that is possible.

    Args:
      model: from `load_model`. It is left as it is.
      batches: a few typical inputs, which fix the range of each layer's input. Each is one input, or a tuple of inputs
        by position, or a dict of them by name.
      exclude: the paths of layers to leave in float, with all below them.

    Returns:
      A Model in eval mode.
    """
    source_of(model)
    model = nnx.clone(model)
    model.eval()
    skipped = _excluded(model, [exclude] if isinstance(exclude, str) else exclude)
    for _, layer in walk(model):
        if isinstance(layer, LAYERS):
            make_rounded(layer, 0, 0)
    layers = rounded_layers(model)
    ranks, seen = collections.defaultdict[int, set[int]](set), collections.defaultdict[str, list[Array]](list)

    def observe(path: str, layer: Rounded, x: Any, *args: Any, **kwargs: Any) -> Any:
        values = real_values(x, layer, kwargs.get("lengths"))
        ranks[id(layers[path])].add(values.ndim)
        ends = jnp.stack([values.min(initial=0), values.max(initial=0)])
        jax.debug.callback(seen[path].append, jnp.where(jnp.isnan(values).any(), jnp.nan, ends))
        return layer.call_in_float(x, *args, **kwargs)

    watch(model, batches, observe, "Calibrating")
    if spoilt := [path for path, ends in seen.items() if not np.isfinite(ends).all()]:
        raise ValueError(printable(f"A calibration batch gives {spoilt[0]!r} inputs that are not finite."))
    for path, layer in layers.items():
        if seen[path] and id(layer) not in skipped:
            make_rounded(layer, np.min(seen[path]), np.max(seen[path]))
        else:
            make_float(layer)
    fold_batch_norms(model, ranks, skipped)  # afterwards, for the ranks; it changes no layer's input
    return model


def _excluded(model: Model, paths: Iterable[str]) -> set[int]:
    """The ids of the modules at and below `paths`."""
    modules = {prefix[:-1]: node for prefix, node in walk(model) if isinstance(node, nnx.Module)}
    for path, module in list(modules.items()):  # a projection is also found where the source had it
        modules |= {f"{path}.{name}".lstrip("."): layer for name, layer in moved_layers(module)}
    if unknown := [path for path in paths if path not in modules]:
        close = difflib.get_close_matches(unknown[0], modules, 5, 0.4) or list(modules)[1:11]
        raise ConversionError(printable(f"`exclude` has {unknown[0]!r}, which is no layer. The model has {close}."))
    return {id(node) for path in paths for _, node in walk(modules[path])}


def int8_weights(model: Model) -> dict[str, Int8Weight]:
    """The weights that a model from `quantize` rounds, in the source's names and layouts.

    Each is a named tuple of int8 `values` and of `scales`, one for each output channel. A channel's float weight is
    `values / (127 * scale)`.
    """
    layers = rounded_layers(model).values()
    rounded, weights = {id(kernel.variable) for layer in layers for kernel in kernels_of(layer)}, {}
    for name, (entry, kernels) in weight_kernels(model, source_of(model)).items():
        if any(id(kernel.variable) in rounded for kernel in kernels):
            values = [np.asarray(to_int8(kernel.variable[...], kernel.spread_scales())) for kernel in kernels]
            weights[name] = Int8Weight(entry.join(values), joined_scales(kernels))
    return weights
