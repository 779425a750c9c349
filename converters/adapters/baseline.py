"""Remembers a model from transformers as it was converted, to tell later where it has left its checkpoint."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, UInt32

from converters.interface import GraphModule, kind_of, set_source, source_of
from converters.layouts.entries import entries
from converters.provenance import Pretrained
from converters.runtime.variables import origin_of
from converters.trees import walk

_INTERCHANGEABLE = ("Linear", "Dropout", "Identity")
"""The ends of the names of source classes whose place a Flax layer can take without changing what transformers runs."""


def remember_baseline(model: nnx.Module) -> None:
    source = source_of(model)
    if source and source.pretrained:
        roles = {path: role for path, node in walk(model) if (role := _role(node))}
        pretrained = source.pretrained._replace(checksums=json.dumps(_checksums(model)), roles=json.dumps(roles))
        set_source(model, dataclasses.replace(source, pretrained=pretrained))


def unchanged_weights(model: nnx.Module, pretrained: Pretrained) -> set[str]:
    """The source's names of the weights that are still as in the checkpoint. Adapters do not count as a change."""
    before = json.loads(pretrained.checksums or "{}")
    unchanged = {name for name, checksums in _checksums(model).items() if checksums == before.get(name)}
    return unchanged.difference(pretrained.new)


def replaced_code(model: nnx.Module, pretrained: Pretrained) -> list[str]:
    """The paths at which other code now runs than the source's, or at which a weight from elsewhere lies."""
    roles = json.loads(pretrained.roles)
    return [
        path.removesuffix(".")
        for path, node in walk(model)
        if path in roles and _role(node) != roles[path] and not _is_new_weight(node)
    ]


def _role(node: Any) -> str:
    """The source's class for a module that runs the source's code, and the source's name for a weight."""
    if isinstance(node, GraphModule) and not kind_of(node).endswith(_INTERCHANGEABLE):
        return kind_of(node)
    if isinstance(node, nnx.Param) and (origin := origin_of(node)):
        return origin.name
    return ""


def _is_new_weight(node: Any) -> bool:
    return isinstance(node, nnx.Variable) and origin_of(node) is None


def _checksums(model: nnx.Module) -> dict[str, list[int]]:
    """For each tensor of the source, one for each Variable that holds it or a part of it."""
    found = {name: entry for name, entry in entries(model, "torch").items() if not entry.is_constant}
    return {name: [int(_checksum(x.variable.get_value())) for x in entry.pieces] for name, entry in found.items()}


@jax.jit
def _checksum(array: Array) -> UInt32[Array, ""]:
    """A sum of the bit patterns, weighted by their places. It stays on the devices, however the array is sharded."""
    bits = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
    bits ^= bits >> 16  # the lower half of a bfloat16's is zero
    place = jnp.uint32(0)
    for size, index in zip(array.shape, jnp.indices(array.shape, jnp.uint32, sparse=True), strict=True):
        place = place * size + index
    return (bits * (2 * place + 1)).sum(dtype=jnp.uint32)
