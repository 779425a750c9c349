"""Runs a model on the user's batches, and watches the calls of some of its layers."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array
from rich.console import Console
from rich.progress import track

from converters.common.trees import walk
from converters.layers.watching import watch
from converters.model.interface import graphs_of
from converters.model.module import Model
from converters.model.runtime.run import to_inputs
from fusedops.kernels.sequences import zero_padded
from fusedops.ragged import Ragged


def layers_of(model: Model, kinds: Any) -> dict[str, Any]:
    """Those of these classes, by their paths. A shared one comes once."""
    by_id = {id(layer): (prefix.removesuffix("."), layer) for prefix, layer in walk(model) if isinstance(layer, kinds)}
    if not by_id:
        raise ValueError(
            "`model` has no layer that rounds. `quantize` makes those from linear, convolution and recurrent ones."
        )
    return dict(by_id.values())


def real_values(x: Any, layer: Any, lengths: Array | None) -> Array:
    """A layer's input or output, with zeros for the padding of sequences."""
    if lengths is not None and x.ndim == 3:
        x = Ragged(x if layer.batch_first else x.swapaxes(0, 1), lengths)
    if isinstance(x, Ragged):
        x = zero_padded(x)
    return jnp.asarray(x, jnp.float32)


def as_list(batches: Iterable[Any]) -> list[Any]:
    if hasattr(batches, "shape") or isinstance(batches, Mapping | Ragged):
        raise TypeError("`batches` must be a list of batches. For a single one, pass `[batch]`.")
    if not (listed := list(batches)):
        raise ValueError("`batches` is empty.")
    return listed


def measure(model: Model, batches: list[Any], kinds: Any, watcher: Callable[..., Any], label: str | None) -> None:
    """Runs a copy of `model` in eval mode, under `jit`, with a watcher on each layer of these classes.

    It is called as `watcher(path, layer, call, *args, **kwargs)`. Without a `label` for the progress bar, the model
    is only traced, which is enough for a watcher that looks at shapes.
    """
    graph, state = nnx.split(model)
    input_names = set(graphs_of(model)["forward"].inputs)

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def run(state: nnx.State, arrays: dict[int, Array], others: tuple, nesting: Any) -> None:
        twin = nnx.merge(graph, state, copy=True)
        twin.eval()
        for path, layer in layers_of(twin, kinds).items():
            watch(layer, functools.partial(watcher, path, layer))
        batch = jax.tree.unflatten(nesting, [arrays.get(index, leaf) for index, leaf in enumerate(others)])
        if isinstance(batch, Mapping) and batch.keys() <= input_names:
            twin(**batch)
        elif isinstance(batch, tuple | list):
            twin(*batch)
        else:
            twin(batch)

    for batch in track(batches, label, transient=True, console=Console(stderr=True)) if label else batches:
        inputs = to_inputs(dict(batch) if isinstance(batch, Mapping) else batch, model.dtype)
        # Only the arrays are traced: a scripted model may branch on a Python number.
        leaves, nesting = jax.tree.flatten(inputs)
        arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        others = tuple(None if index in arrays else leaf for index, leaf in enumerate(leaves))
        (run if label else run.trace)(state, arrays, others, nesting)
        jax.effects_barrier()
