"""`sharding=`: from what the user gave to a sharding for each Variable."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.typing import Dtype
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from converters.assembly.dtypes import stored_dtype
from converters.common.errors import InputError, printable

Placement = NamedSharding | PartitionSpec
ShardingOption = Mesh | Placement | Callable[[str, jax.ShapeDtypeStruct], Placement | None] | None


def check_sharding(option: ShardingOption) -> None:
    if isinstance(option, PartitionSpec):
        _on_a_mesh(option)
    elif not (option is None or isinstance(option, Mesh | NamedSharding) or callable(option)):
        raise InputError(
            "`sharding` must be a Mesh, a NamedSharding, a PartitionSpec, or a function of a weight's path and shape, "
            f"but is a {type(option).__name__}."
        )


def shardings_for(
    variables: Mapping[str, nnx.Variable], option: ShardingOption, param_dtype: Dtype | None
) -> dict[str, NamedSharding | None]:
    """By path. Only weights are split: every device gets the statistics, the buffers and the random streams whole."""
    if option is None:
        return dict.fromkeys(variables)
    weights = {
        path: jax.ShapeDtypeStruct(variable.shape, stored_dtype(variable, variable.dtype, param_dtype))
        for path, variable in variables.items()
        if isinstance(variable, nnx.Param)
    }
    mesh: Mesh | AbstractMesh
    if isinstance(option, Mesh):
        mesh, chosen = option, {path: _spread(weight.shape, option) for path, weight in weights.items()}
    elif isinstance(option, Placement):
        sharding = _on_a_mesh(option)
        mesh, chosen = sharding.mesh, {path: sharding for path, x in weights.items() if _fits(x.shape, sharding)}
    else:
        answers = {path: option(path, weight) for path, weight in weights.items()}
        chosen = {path: _checked(answer, path, weights[path]) for path, answer in answers.items() if answer is not None}
        mesh = _common_mesh(chosen)
    whole = NamedSharding(mesh, PartitionSpec())
    return {path: chosen.get(path, whole) for path in variables}


def _spread(shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """Each axis of the mesh splits the longest axis of the weight that it divides, and if it can, one that is whole."""
    sizes = list(shape)
    names: list[tuple[str, ...]] = [()] * len(shape)
    is_matrix = len(shape) > 1  # a bias or a scale is too small to be worth gathering
    for name, count in mesh.shape.items():
        divisible = [axis for axis, size in enumerate(sizes) if size % count == 0]
        if is_matrix and divisible and count > 1:
            longest = max(divisible, key=lambda axis: (not names[axis], sizes[axis]))
            sizes[longest] //= count
            names[longest] += (name,)
    return NamedSharding(mesh, PartitionSpec(*(each or None for each in names)))


def _fits(shape: tuple[int, ...], sharding: NamedSharding) -> bool:
    def count(names: Any) -> int:
        return math.prod(sharding.mesh.shape[name] for name in np.atleast_1d(names or ()))

    counts = [count(names) for names in sharding.spec]
    return len(counts) <= len(shape) and all(size % each == 0 for size, each in zip(shape, counts, strict=False))


def _on_a_mesh(placement: Placement) -> NamedSharding:
    if isinstance(placement, NamedSharding):
        return placement
    return NamedSharding(_current_mesh(), placement)


def _current_mesh() -> Mesh:
    if (mesh := jax.sharding.get_mesh()).empty:
        raise InputError("`sharding` names no mesh. Load under `jax.set_mesh(mesh)`, or give it `jax.NamedSharding`s.")
    return mesh


def _checked(answer: Any, path: str, weight: jax.ShapeDtypeStruct) -> NamedSharding:
    if not isinstance(answer, Placement):
        raise InputError(
            printable(
                f"`sharding` must return a PartitionSpec, a NamedSharding or None, but gave {answer!r} for `{path}`."
            )
        )
    sharding = _on_a_mesh(answer)
    if not _fits(weight.shape, sharding):
        raise InputError(
            printable(
                f"`sharding` gave {sharding.spec} for `{path}`, but a mesh of {dict(sharding.mesh.shape)} cannot split "
                f"its shape {weight.shape} evenly in that way."
            )
        )
    return sharding


def _common_mesh(shardings: Mapping[str, NamedSharding]) -> Mesh | AbstractMesh:
    meshes = {sharding.mesh for sharding in shardings.values()}
    if len(meshes) > 1:
        raise InputError("`sharding` must put all weights on one mesh, because one program computes with them all.")
    return meshes.pop() if meshes else _current_mesh()
