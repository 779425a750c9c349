"""`quantize`, and `int8_weights` for its result."""

import collections
import contextlib
import difflib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Float, Int8
from rich.progress import track

from converters.errors import ConversionError, printable
from converters.int8.folding import fold_batch_norms
from converters.int8.kernels import LAYERS, kernels_of
from converters.int8.layers import Rounded, make_float, make_rounded
from converters.int8.scales import joined_scales, source_of, weight_kernels
from converters.layouts import walk
from converters.model import Model
from fusedops.quant import to_int8
from fusedops.ragged import Ragged


class Int8Weight(NamedTuple):
    """The float weight is `values / (127 * scales)`, with one scale for each output channel."""

    values: Int8[np.ndarray, "..."]
    scales: Float[np.ndarray, " channels"]


def quantize(model: Model, batches: Iterable[Any], *, exclude: str | Sequence[str] = ()) -> Model:
    """Returns a copy of `model` that rounds as int8 would, and trains through the rounding.

    Linear, convolution and recurrent layers, and the projections of attention, round their weights per channel and their
    inputs per tensor. Batch norms are folded into them first where that is possible.

    Args:
      model: from `load_model`. It is left as it is.
      batches: a few typical inputs, which fix the range of each layer's input. Each is one input, or a tuple of inputs by
        position, or a dict of them by name.
      exclude: the paths of layers to leave in float, with all below them.

    Returns:
      A Model in eval mode.
    """
    source_of(model)
    model = nnx.clone(model)
    model.eval()
    skipped = _excluded(model, [exclude] if isinstance(exclude, str) else exclude)
    paths = {id(layer): (prefix[:-1], layer) for prefix, layer in walk(model) if isinstance(layer, LAYERS)}
    for _, layer in paths.values():
        make_rounded(layer, 0, 0)
    ranks, ranges = collections.defaultdict[int, set[int]](set), dict[int, tuple[float, float]]()

    def observe(layer: Rounded, x: Any, *args: Any, **kwargs: Any) -> Any:
        values, (low, high) = real_values(x, layer, kwargs), ranges.get(id(layer), (0, 0))
        if not np.isfinite(values).all():
            raise ValueError(
                printable(f"A calibration batch gives {paths[id(layer)][0]!r} inputs that are not finite.")
            )
        ranks[id(layer)].add(np.ndim(x))
        ranges[id(layer)] = float(values.min(initial=low)), float(values.max(initial=high))
        return layer.call_in_float(x, *args, **kwargs)

    watch(model, batches, observe, "Calibrating")
    for key, (_, layer) in paths.items():
        if key in ranges and key not in skipped:
            make_rounded(layer, *ranges[key])
        else:
            make_float(layer)
    fold_batch_norms(model, ranks, skipped)  # afterwards, for the ranks; it changes no layer's input
    return model


def _excluded(model: Model, paths: Iterable[str]) -> set[int]:
    """The ids of the modules at and below `paths`."""
    modules = {prefix[:-1]: node for prefix, node in walk(model) if isinstance(node, nnx.Module)}
    for path, module in list(modules.items()):  # a projection is also found where the source had it
        modules |= {f"{path}.{name}".lstrip("."): getattr(module, name) for name, _ in vars(module).get("_moved", ())}
    if unknown := [path for path in paths if path not in modules]:
        close = difflib.get_close_matches(unknown[0], modules, 5, 0.4) or list(modules)[1:11]
        raise ConversionError(printable(f"`exclude` has {unknown[0]!r}, which is no layer. The model has {close}."))
    return {id(node) for path in paths for _, node in walk(modules[path])}


def real_values(x: Any, layer: Any, kwargs: Mapping[str, Any]) -> np.ndarray:
    """The values of a layer's input or output, without the padding of sequences."""
    if isinstance(x, Ragged):
        return np.asarray(x.to_lod()[0], np.float32)
    values, lengths = np.asarray(x, np.float32), kwargs.get("lengths")
    if lengths is None or values.ndim != 3:
        return values
    return real_values(Ragged(values if layer.batch_first else values.swapaxes(0, 1), lengths), layer, {})


def watch(model: Model, batches: Iterable[Any], watcher: Callable[..., Any], label: str) -> None:
    """Runs `model` outside `jit`, with `watcher` in each rounded layer's place. Its state is put back afterwards."""
    if hasattr(batches, "shape") or isinstance(batches, Mapping | Ragged):
        raise TypeError("`batches` must be a list of batches. For a single one, pass `[batch]`.")
    with _watching(model, watcher):
        count = itertools.count()
        for batch, _ in zip(track(batches, label, transient=True), count, strict=False):
            if isinstance(batch, Mapping) and batch.keys() <= set(dict(model._methods)["forward"].inputs):
                model(**batch)
            else:
                model(*batch) if isinstance(batch, tuple | list) else model(batch)
    if not next(count):
        raise ValueError("`batches` is empty.")


@contextlib.contextmanager
def _watching(model: Model, watcher: Callable[..., Any]) -> Iterator[None]:
    layers = [layer for _, layer in nnx.iter_modules(model) if isinstance(layer, Rounded)]
    state = [(node, node.get_value()) for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)]
    for layer in layers:
        vars(layer)["watcher"] = watcher
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["watcher"]
        for variable, value in state:
            variable.set_value(value)


def int8_weights(model: Model) -> dict[str, Int8Weight]:
    """The weights that a model from `quantize` rounds, as `Int8Weight(values, scales)` in the source's names and layouts."""
    layers = [layer for _, layer in nnx.iter_modules(model) if isinstance(layer, Rounded)]
    if not layers:
        raise ValueError("`model` rounds nothing. Pass the result of `quantize`.")
    rounded, weights = {id(kernel.variable) for layer in layers for kernel in kernels_of(layer)}, {}
    for name, (entry, kernels) in weight_kernels(model, source_of(model)).items():
        if any(id(kernel.variable) in rounded for kernel in kernels):
            values = [np.asarray(to_int8(kernel.variable[...], kernel.spread_scales())) for kernel in kernels]
            weights[name] = Int8Weight(entry.join(values), joined_scales(kernels))
    return weights
