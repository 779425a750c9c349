"""Runs a model whose weights or inputs are sharded over Explicit mesh axes.

On such axes, JAX wants to be told the sharding of each gather, reshape and product whose result is ambiguous. The
source's code does not say. So inside the model the axes are Auto, and XLA chooses, as under `jax.sharding.auto_axes`.
Outside, weights and their gradients keep their shardings, and the outputs are split as the inputs are.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from converters.common.trees import nested_map, walk


def _explicit_mesh(module: nnx.Module, inputs: Any) -> AbstractMesh | None:
    """The mesh that this call runs on, if any of its axes is Explicit."""
    first_weight = next((node for _, node in walk(module) if isinstance(node, nnx.Param)), None)
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in _arrays((first_weight, inputs)))]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def call_on_auto_axes(call: Callable[[Any, Any], Any], module: nnx.Module, inputs: Any) -> Any:
    """`call(module, inputs)`. On Explicit axes it gets a copy of the module, and its changes are written back."""
    if (mesh := _explicit_mesh(module, inputs)) is None:
        return call(module, inputs)
    auto_mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    graphdef, state = nnx.split(module)
    with jax.sharding.use_abstract_mesh(auto_mesh):
        twin = nnx.merge(graphdef, _map_arrays(_to_auto, state))
        before = {path: jax.tree.flatten(variable) for path, variable in nnx.to_flat_state(nnx.state(twin))}
        outputs = call(twin, nested_map(functools.partial(_map_arrays, _to_auto), inputs))
        after = nnx.to_flat_state(nnx.state(twin))

    with jax.sharding.use_abstract_mesh(mesh):
        originals = dict(nnx.to_flat_state(state))
        changed = {
            path: _map_arrays(functools.partial(_split_like, _arrays(originals.get(path))), variable)
            for path, variable in after
            if not is_unchanged(variable, before.get(path))
        }
        nnx.update(module, nnx.from_flat_state(changed))
        like_the_inputs = functools.partial(_split_like, _arrays(inputs))
        return nested_map(functools.partial(_map_arrays, like_the_inputs), outputs)


def is_under_jit() -> bool:
    """Only then does an operation without traced operands give a tracer."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


@contextlib.contextmanager
def at_trace_time() -> Iterator[None]:
    """Computes constants at once. That needs no mesh, and JAX cannot do it on the mesh of a `shard_map`."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.ensure_compile_time_eval():
        yield


def _arrays(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _map_arrays(change: Callable[[jax.Array], jax.Array], tree: Any) -> Any:
    return jax.tree.map(lambda leaf: change(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def is_unchanged(variable: Any, before: Any) -> bool:
    """`before` is what `jax.tree.flatten` gave for it earlier."""
    leaves, nesting = jax.tree.flatten(variable)
    return before is not None and nesting == before[1] and list(map(id, leaves)) == list(map(id, before[0]))


def _to_auto(x: jax.Array) -> jax.Array:
    """This changes only its type. No data moves."""
    return jax.sharding.reshard(x, PartitionSpec())


def _split_like(models: list[jax.Array], x: jax.Array) -> jax.Array:
    """Each axis that is split in `models` splits one of the same size in `x`: the same axis if it can, or the first."""
    spec: list[Any] = [None] * x.ndim
    used: set[str] = set()
    for model in models:
        for position, names in enumerate(jax.typeof(model).sharding.spec):
            fitting = [axis for axis, size in enumerate(x.shape) if size == model.shape[position] and not spec[axis]]
            mesh_axes = set(jax.tree.leaves(names))
            if fitting and mesh_axes and mesh_axes.isdisjoint(used):
                spec[position if position in fitting else fitting[0]] = names
                used |= mesh_axes
    return jax.sharding.reshard(x, PartitionSpec(*spec))
