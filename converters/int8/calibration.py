"""`quantize`, and `int8_weights` for its result."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int8

from converters.adapters.merging import with_merged_adapters
from converters.common.errors import ConversionError, closest_names, printable
from converters.common.processes import gather
from converters.common.trees import walk
from converters.int8.folding import fold_batch_norms
from converters.int8.kernels import LAYERS, kernels_of
from converters.int8.layers import InputRange, IntegerRange, Rounded, make_float, make_rounded
from converters.int8.measuring import as_list, layers_of, measure, real_values
from converters.int8.ranges import METHODS, Histogram, Method
from converters.int8.results import Plan, Site, add_rounding, observing, remove_rounding
from converters.int8.scales import joined_scales, weight_kernels, whole_source
from converters.model.module import Model
from fusedops.batchnorm import Normalization
from fusedops.checks import check_choice


class Int8Weight(NamedTuple):
    """The float weight is `values / (127 * scales)`, with one scale for each output channel."""

    values: Int8[np.ndarray, "..."]
    scales: Float[np.ndarray, " channels"]


def quantize(
    model: Model,
    batches: Iterable[Any],
    *,
    exclude: str | Sequence[str] = (),
    round_results: bool = False,
    calibration: Method = "max",
    percentile: float = 99.99,
) -> Model:
    """Returns a copy of `model` that simulates int8 arithmetic, and that you can fine-tune through the rounding.

    Linear, convolution and recurrent layers, and the projections of attention, round their weights per channel and
    their inputs per tensor. Where possible, a batch norm is first folded into the layer before it.

    Args:
      model: a converted model. It is not changed. If it has LoRA adapters, they are merged in the copy.
      batches: a few typical batches, which determine the range of each layer's input. Each batch is a single input, a
        tuple of positional inputs, or a dict of named inputs.
      exclude: the paths of layers to leave in floating point, together with their submodules.
      round_results: whether to also round the outputs of convolutions, residual sums and biases, as integer kernels do.
        Set it for a model that you will export, so that the runtime can use those kernels.
      calibration: how to choose each range. "max" covers every value that was seen, "percentile" leaves out the largest
        values, and "mse" chooses the range with the least squared error.
      percentile: the percentage of the nonzero values that `calibration="percentile"` covers.

    Returns:
      A `Model` in eval mode.

    Examples:
      >>> import torch
      >>> model = converters.load_model(torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 8))))
      >>> batches = [np.ones((3, 4), np.float32)]
      >>> converters.quantize(model, batches)(batches[0]).shape
      (3, 8)
    """
    whole_source(model)
    check_choice("calibration", calibration, METHODS)
    if not 50 <= percentile <= 100:
        raise ValueError(f"`percentile` must be a percentage from 50 to 100, such as 99.99, but is {percentile}.")
    batches = as_list(batches)
    model = nnx.clone(with_merged_adapters(model))
    model.eval()
    skipped = _excluded(model, [exclude] if isinstance(exclude, str) else exclude)
    layers = layers_of(model, LAYERS)

    # A model that was quantised before starts afresh, but a layer that its source has quantised stays as it is.
    remove_rounding(model)
    for layer in layers.values():
        if isinstance(layer, Rounded) and layer.input_range is None:
            skipped.add(id(layer))
        elif isinstance(layer, Rounded):
            make_float(layer)
    if any(isinstance(node, Normalization) for _, node in walk(model)):  # the ranks take a trace of their own
        fold_batch_norms(model, _input_ranks(model, batches), skipped)

    plan = Plan(model, skipped) if round_results else None
    histograms = _calibrate(model, batches, plan, calibration)
    ends = {key: seen.ends(calibration, percentile) for key, seen in histograms.items() if not seen.is_empty}
    for reader, origins in plan.origins.items() if plan else ():
        if reader in ends and origins <= ends.keys():
            shared = [ends[origin] for origin in origins]
            ends[reader] = min(low for low, _ in shared), max(high for _, high in shared)

    kind: type = IntegerRange if round_results else InputRange
    ranges = {key: kind(jnp.array(pair, jnp.float32), origin=None) for key, pair in ends.items()}
    for layer in layers.values():
        if id(layer) in ranges and id(layer) not in skipped:
            make_rounded(layer, ranges[id(layer)])
    add_rounding(model, {site: variable for site, variable in ranges.items() if isinstance(site, Site)})
    # A step that donates this model would otherwise delete the arrays of the float one.
    nnx.update(model, jax.tree.map(jnp.copy, nnx.state(model)))
    return model


def _input_ranks(model: Model, batches: list[Any]) -> dict[int, set[int]]:
    """The numbers of axes that each layer's input has, by the layer's id."""
    layers, ranks = layers_of(model, LAYERS), collections.defaultdict[int, set[int]](set)

    def note(path: str, layer: Any, call: Callable[..., Any], x: Any, /, *args: Any, **kwargs: Any) -> Any:
        ranks[id(layers[path])].add(real_values(x, layer, None).ndim)
        return call(x, *args, **kwargs)

    measure(model, batches, LAYERS, note, label=None)
    return ranks


def _calibrate(model: Model, batches: list[Any], plan: Plan | None, method: Method) -> dict[Any, Histogram]:
    """A histogram for each layer's input, by the layer's id, and one for each site of the plan."""
    inputs = collections.defaultdict[str, Histogram](Histogram)  # in the order of the calls
    limits = plan.rectified if plan else {}
    sites = {site: Histogram() for site in limits}

    def record(histogram: Histogram, x: Array) -> None:
        if method == "max":  # it needs only the extremes, so the rest stays on the device
            x = jnp.where(jnp.isnan(x).any(), jnp.nan, jnp.stack([x.min(initial=0), x.max(initial=0)]))
        jax.debug.callback(histogram.add, x)

    def observe_input(path: str, layer: Any, call: Callable[..., Any], x: Any, /, *args: Any, **kwargs: Any) -> Any:
        record(inputs[path], real_values(x, layer, kwargs.get("lengths")))
        return call(x, *args, **kwargs)

    def observe_site(site: Site, x: Array) -> None:
        record(sites[site], x if limits[site] is None else jnp.clip(x, 0, limits[site]))

    twin = observing(model, {site: functools.partial(observe_site, site) for site in sites})
    measure(twin, batches, LAYERS, observe_input, "Calibrating")
    if spoilt := [path for path, seen in inputs.items() if not seen.is_finite]:
        raise ValueError(printable(f"A calibration batch gives {spoilt[0]!r} inputs that are not finite."))
    if not all(seen.is_finite for seen in sites.values()):
        raise ValueError("A calibration batch gives a convolution or a sum results that are not finite.")
    return {id(layer): inputs[path] for path, layer in layers_of(model, LAYERS).items()} | sites


def _excluded(model: Model, paths: Iterable[str]) -> set[int]:
    """The ids of the modules at and below `paths`."""
    modules = {prefix[:-1]: node for prefix, node in walk(model) if isinstance(node, nnx.Module)}
    if unknown := [path for path in paths if path not in modules]:
        close = closest_names(unknown[0], modules)
        raise ConversionError(printable(f"`exclude` has {unknown[0]!r}, which is not a layer. The model has {close}."))
    return {id(node) for path in paths for _, node in walk(modules[path])}


def int8_weights(model: Model) -> dict[str, Int8Weight]:
    """Returns the integer weights of a model from `quantize`, under the source's names and in its layouts.

    Each entry is a named tuple with the int8 `values`, and with `scales`, which has one number for each output channel.
    A channel's floating-point weight is `values / (127 * scale)`.

    Examples:
      >>> import torch
      >>> model = converters.load_model(torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 8))))
      >>> quantized = converters.quantize(model, [np.ones((3, 4), np.float32)])
      >>> values, scales = converters.int8_weights(quantized)["0.weight"]
      >>> values.dtype.name, values.shape, scales.shape
      ('int8', (8, 4), (8,))
    """
    layers = layers_of(model, Rounded).values()
    rounded, weights = {id(kernel.variable) for layer in layers for kernel in kernels_of(layer)}, {}
    for name, (entry, kernels) in weight_kernels(model, whole_source(model)).items():
        if any(id(kernel.variable) in rounded for kernel in kernels):
            values = [gather(kernel.integers()) for kernel in kernels]
            weights[name] = Int8Weight(entry.join(values), joined_scales(kernels))
    return weights
