"""Opens format 2, and format 1 after `version_1.py`."""

import dataclasses
from typing import Any, NamedTuple

from flax import nnx

from converters.adapters.loose import connect_adapters
from converters.assembly.naming import name_by_place
from converters.common.frameworks import Framework
from converters.graph.provenance import CallSignature, Notes, PaddleProgram, Pretrained, Ranges, Source
from converters.model.interface import GraphModule
from converters.saving.migrations import flat_step, fused_attention
from converters.saving.migrations.checksums import StoredWeights
from converters.saving.migrations.complex_weights import store_as_pairs
from converters.saving.migrations.fused_attention import Moves
from converters.saving.migrations.marks import make_attention_explicit
from converters.saving.migrations.signatures import Signature, with_source_signature
from converters.saving.migrations.streams import give_streams
from converters.saving.parts import Parts


class HostStream(NamedTuple):
    """The counter from which a model without a random stream drew."""

    seed: int
    calls: int


def _grouped_source(framework: Framework, pretrained: Pretrained | None = None, **flat: Any) -> Source:
    """The fields of all features used to lie side by side."""
    renamed = {"program": "data", "stored_ranges": "stored"}
    flat = {renamed.get(name, name): value for name, value in flat.items()}
    kinds = CallSignature, Notes, PaddleProgram, Ranges
    groups: list[Any] = [kind(**{name: flat.pop(name) for name in kind._fields if name in flat}) for kind in kinds]
    signature, notes, program, ranges = groups
    return Source(framework, signature, notes, program, ranges, pretrained, **flat)


RETIRED_RECORDS: dict[str, Any] = {
    "Source": _grouped_source,
    "Signature": Signature,
    "HostStream": HostStream,
    "DecodingStep": flat_step.FlatStep,
}

_FASTER = {"nnx.LayerNorm": "LayerNorm", "nnx.Dropout": "Dropout"}
"""The executor used to swap our kernels into these layers of Flax. Now subclasses hold them."""


def with_faster_layers(entries: list[Any]) -> list[Any]:
    """Renames the layers that a converted module holds directly, in the file's list of objects."""
    models = [entry for entry in entries if entry.get("module") == "Model"]
    held = [
        x for entry in models for part in ("attributes", "members", "assigned") for x in entry.get(part, {}).values()
    ]
    indices = {x["index"] for x in held if isinstance(x, dict) and x["type"] == "object"}
    return [
        entry | {"module": _FASTER[entry["module"]]} if index in indices and entry.get("module") in _FASTER else entry
        for index, entry in enumerate(entries)
    ]


class Migration:
    """Of one file. The decoder shows it each Variable and each module, children first, and then the whole model."""

    def __init__(self) -> None:
        self._weights = StoredWeights()
        self._seed = 0
        self._moves: dict[int, Moves] = {}
        """For each module that is built, by its id."""
        self._last_moves: Moves = {}

    def note(self, built: Any) -> None:
        if isinstance(built, nnx.Variable):
            self._weights.note(built)
        else:
            self._moves[id(built)] = self._last_moves

    def migrate(self, name: str, parts: Parts) -> Parts:
        """Those of the module that is built next."""
        self._last_moves = {}
        if name != "Model":
            return parts
        if stream := parts.records.pop("host_stream", None):
            self._seed = stream.seed + stream.calls

        held = parts.members | parts.assigned
        below = {
            (member, *old): move.under(member)
            for member, child in held.items()
            for old, move in self._moves.get(id(child), {}).items()
        }
        self._last_moves = below | fused_attention.dissolve(parts)
        methods = dict(parts.arguments["methods"])
        if (source := parts.records.get("source")) and source.pretrained and source.pretrained.decoding_step:
            step, cached = flat_step.migrate(source.pretrained.decoding_step, methods["forward"])
            methods |= cached
            pretrained = source.pretrained._replace(decoding_step=step)
            parts.records["source"] = dataclasses.replace(source, pretrained=pretrained)
        methods = {key: fused_attention.relinked(graph, self._last_moves) for key, graph in methods.items()}
        if signature := parts.records.pop("signature", None):
            methods = with_source_signature(methods, signature)
        parts.arguments["methods"] = tuple(methods.items())
        return parts

    def finish(self, model: GraphModule) -> None:
        fused_attention.update_notes(model)
        give_streams(model, self._seed)
        make_attention_explicit(model)
        store_as_pairs(model)
        name_by_place(model)
        self._weights.renew_checksums(model)  # it also notes the model's code, which must be without adapters
        connect_adapters(model)
