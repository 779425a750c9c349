"""Runs a model on the user's batches, and looks at the calls of its rounded layers."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array
from rich.progress import track

from converters.int8.layers import Rounded
from converters.layouts import walk
from converters.model import Model
from converters.runtime.handles import nested_map
from fusedops.kernels.sequences import zero_padded
from fusedops.ragged import Ragged


def rounded_layers(model: Model) -> dict[str, Rounded]:
    """Each once, by its path."""
    found = dict(
        {id(layer): (prefix[:-1], layer) for prefix, layer in walk(model) if isinstance(layer, Rounded)}.values()
    )
    if not found:
        raise ValueError(
            "`model` has no layer that rounds. `quantize` makes those from linear, convolution and recurrent ones."
        )
    return found


def real_values(x: Any, layer: Any, lengths: Array | None) -> Array:
    """A layer's input or output, with zeros for the padding of sequences."""
    if lengths is not None and x.ndim == 3:
        x = Ragged(x if layer.batch_first else x.swapaxes(0, 1), lengths)
    if isinstance(x, Ragged):
        x = zero_padded(x)
    return jnp.asarray(x, jnp.float32)


def watch(model: Model, batches: Iterable[Any], watcher: Callable[..., Any], label: str) -> None:
    """Calls `watcher(path, layer, ...)` in each rounded layer's place, on a copy in eval mode and under `jit`."""
    if hasattr(batches, "shape") or isinstance(batches, Mapping | Ragged):
        raise TypeError("`batches` must be a list of batches. For a single one, pass `[batch]`.")
    graph, state = nnx.split(model)
    names, is_empty = set(dict(model._methods)["forward"].inputs), True

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def run(state: nnx.State, arrays: dict[int, Array], others: tuple, nesting: Any) -> None:
        twin = nnx.merge(graph, state, copy=True)
        twin.eval()
        for path, layer in rounded_layers(twin).items():
            vars(layer)["watcher"] = functools.partial(watcher, path)
        batch = jax.tree.unflatten(nesting, [arrays.get(index, leaf) for index, leaf in enumerate(others)])
        if isinstance(batch, Mapping) and batch.keys() <= names:
            twin(**batch)
        else:
            twin(*batch if isinstance(batch, tuple | list) else [batch])

    for batch in track(batches, label, transient=True):
        leaves, nesting = jax.tree.flatten(
            nested_map(model._admit, dict(batch) if isinstance(batch, Mapping) else batch)
        )
        arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        run(state, arrays, tuple(None if index in arrays else leaf for index, leaf in enumerate(leaves)), nesting)
        jax.effects_barrier()
        is_empty = False
    if is_empty:
        raise ValueError("`batches` is empty.")
