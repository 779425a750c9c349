"""Remembers a model from transformers as it was converted, to tell later where it has left its checkpoint."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from flax import nnx

from converters.common.checksums import checksum
from converters.export.structure import roles_of, stamp_code
from converters.graph.provenance import Pretrained
from converters.model.entries import Entry, entries
from converters.model.interface import set_source, source_of


def remember_baseline(model: nnx.Module) -> None:
    source = source_of(model)
    if source and source.pretrained:
        stamp_code(model)
        roles, checksums = roles_of(model), {name: _checksums(entry, {}) for name, entry in _weights(model).items()}
        pretrained = source.pretrained._replace(checksums=json.dumps(checksums), roles=json.dumps(roles))
        set_source(model, dataclasses.replace(source, pretrained=pretrained))


def unchanged_weights(
    model: nnx.Module, pretrained: Pretrained, unrounded: Sequence[tuple[nnx.Variable, int | None]] = ()
) -> set[str]:
    """The source's names of the weights that are still as in the checkpoint. Adapters do not count as a change.

    Nor does quantisation: `unrounded` has the checksums from before that. Without one, only a new shape shows.
    """
    before, shapes = json.loads(pretrained.checksums or "{}"), json.loads(pretrained.shapes)
    known = {id(variable): number for variable, number in unrounded}

    def is_unchanged(name: str, entry: Entry) -> bool:
        now = _checksums(entry, known)
        return list(entry.shape) == shapes.get(name) if None in now else now == before.get(name)

    return {name for name, entry in _weights(model).items() if is_unchanged(name, entry)}.difference(pretrained.new)


def _weights(model: nnx.Module) -> dict[str, Entry]:
    return {name: entry for name, entry in entries(model, "torch").items() if not entry.is_constant}


def _checksums(entry: Entry, known: Mapping[int, int | None]) -> list[int | None]:
    """One for each Variable that holds the tensor or a part of it."""
    return [known[id(x)] if id(x) in known else checksum(x.get_value()) for x, *_ in entry.pieces]
