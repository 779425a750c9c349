"""Remembers a model from transformers as it was converted, to tell later where it has left its checkpoint."""

import dataclasses
import json

from flax import nnx

from converters.export.checksums import checksum
from converters.export.structure import roles_of, stamp_code
from converters.graph.provenance import Pretrained
from converters.model.entries import entries
from converters.model.interface import set_source, source_of


def remember_baseline(model: nnx.Module) -> None:
    source = source_of(model)
    if source and source.pretrained:
        stamp_code(model)
        roles = roles_of(model)
        pretrained = source.pretrained._replace(checksums=json.dumps(_checksums(model)), roles=json.dumps(roles))
        set_source(model, dataclasses.replace(source, pretrained=pretrained))


def unchanged_weights(model: nnx.Module, pretrained: Pretrained) -> set[str]:
    """The source's names of the weights that are still as in the checkpoint. Adapters do not count as a change."""
    before = json.loads(pretrained.checksums or "{}")
    unchanged = {name for name, checksums in _checksums(model).items() if checksums == before.get(name)}
    return unchanged.difference(pretrained.new)


def _checksums(model: nnx.Module) -> dict[str, list[int]]:
    """For each tensor of the source, one for each Variable that holds it or a part of it."""
    found = {name: entry for name, entry in entries(model, "torch").items() if not entry.is_constant}
    return {name: [checksum(x.variable.get_value()) for x in entry.pieces] for name, entry in found.items()}
