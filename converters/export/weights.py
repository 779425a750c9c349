"""`export_weights`: the layout table, read backwards."""

import collections
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx

from converters.errors import ConversionError, printable
from converters.export import files
from converters.formats.checkpoint import Framework
from converters.graph.units import Part
from converters.layouts import is_abstract, module_slots, reparametrized, walk
from converters.layouts.slots import Layout, Slot
from converters.provenance import Loaded, Outline, Spare
from converters.runtime.variables import Origin, origin_of
from fusedops.checks import check_choice


class Piece(NamedTuple):
    variable: nnx.Variable
    layout: Layout
    part: Part


@dataclasses.dataclass
class Entry:
    """A tensor of the source, and the Variables that it is made of."""

    pieces: list[Piece]
    dtype: str
    is_constant: bool = False
    spelling: tuple[str, tuple[Outline, ...], int] | None = None
    """If the source splits it, as weight norm does: how, into which tensors, and its axis of outputs."""

    def join(self, arrays: list[np.ndarray]) -> np.ndarray:
        """From one array for each piece, laid out as its Variable."""
        parts = [piece.layout.to_source(array) for piece, array in zip(self.pieces, arrays, strict=True)]
        return np.array(np.concatenate(parts, self.pieces[0].part.axis) if len(parts) > 1 else parts[0], order="C")


def export_weights(
    module: nnx.Module, framework: Framework, path: str | os.PathLike[str] | None = None
) -> dict[str, np.ndarray]:
    """Returns the weights of `module` under the source's names, in its layouts and dtypes.

    Source tensors that were loaded but never used come back unchanged. A layer that has no source, such as a new head,
    goes out under its path.

    Args:
      module: a converted model, or a module that you wrote.
      framework: "torch" or "paddle".
      path: also writes them to this `.safetensors` or `.pdparams` file, or to this `.pdiparams` for the program that a
        Paddle model was converted from. A write that fails leaves an earlier file whole.

    Raises:
      ConversionError: if the source could not take the weights as they are now.
    """
    check_choice("framework", framework, ("torch", "paddle"))
    if not isinstance(module, nnx.Module):
        raise TypeError(f"`module` must be an nnx.Module, but is a {type(module).__name__}.")
    found = entries(module, framework)
    if any(entry.is_constant and isinstance(entry.pieces[0].variable, nnx.Param) for entry in found.values()):
        raise ConversionError("The source was frozen, so its weights have no names. Convert it without freezing.")
    tensors = {name: spare.array for name, spare in _spares(module, framework)}
    for name, entry in found.items():
        if not entry.is_constant:
            tensors |= _values(name, entry)
    if path is not None:
        files.write(tensors, Path(path).expanduser(), framework, vars(module).get("_source"))
    return tensors


def _values(name: str, entry: Entry) -> dict[str, np.ndarray]:
    if any(is_abstract(piece.variable) for piece in entry.pieces):
        raise ConversionError(printable(f"{name!r} is abstract, so it has no values to export."))
    whole = entry.join([np.asarray(piece.variable.get_value()) for piece in entry.pieces])
    if entry.spelling is None:
        return {name: _cast(name, whole, entry.dtype)}
    form, outlines, output_axis = entry.spelling
    parts = reparametrized.split(form, whole, [outline.shape for outline in outlines], output_axis)
    return {o.name: _cast(o.name, part, o.dtype) for o, part in zip(outlines, parts, strict=True)}


def _cast(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, order="C", copy=False)  # safetensors would write any other order as it lies
    if cast is not array and (np.isfinite(cast) != np.isfinite(array)).any():
        raise ConversionError(printable(f"{name!r} now has values that do not fit in the source's {dtype}."))
    return cast


def _spares(module: nnx.Module, framework: Framework) -> Iterator[tuple[str, Spare]]:
    for prefix, root, node in _nodes(module):
        fields = vars(node) if isinstance(node, nnx.Module) else {}
        yield from ((root + spare.outline.name, spare) for spare in fields.get("_spare", ()))
        if "_loaded" in fields and fields["_loaded"].framework == framework:
            yield from ((prefix + spare.outline.name, spare) for spare in fields["_loaded"].spare)


def _nodes(module: nnx.Module) -> Iterator[tuple[str, str, object]]:
    """As `walk`, with the path of the whole converted model that each node lies in."""
    roots = [""]
    for prefix, node in walk(module):
        roots = [root for root in roots if prefix.startswith(root)]
        roots += [prefix] * (isinstance(node, nnx.Module) and "_source" in vars(node))
        yield prefix, roots[-1], node


def entries(module: nnx.Module, framework: Framework) -> dict[str, Entry]:
    """Converted Variables know where they came from. The table names all others."""
    converted = collections.defaultdict[str, list[tuple[nnx.Variable, Origin]]](list)
    for _, root, node in _nodes(module):
        if isinstance(node, nnx.Variable) and (origin := origin_of(node)):
            if origin.framework != framework:
                raise ConversionError(f"This model came from {origin.framework}, so its weights can only go there.")
            for name in (origin.name, *origin.aliases):
                converted[root + name].append((node, origin))
    found = dict(_by_table(module, framework))
    for name, held in converted.items():
        if name not in found:  # a layer that took the place of one that is still shared elsewhere
            found[name] = _by_origin(name, held)
    return found


def _by_origin(name: str, held: list[tuple[nnx.Variable, Origin]]) -> Entry:
    pieces: dict[Part, Piece] = {}
    for variable, origin in held:
        known = pieces.setdefault(origin.part, Piece(variable, origin.layout, origin.part))
        if known.variable is not variable and not np.array_equal(known.variable.get_value(), variable.get_value()):
            raise ConversionError(printable(f"Two Variables with different values both come from {name!r}."))
    if len(pieces) != origin.part.pieces:
        raise ConversionError(printable(f"Only a part of {name!r} is left: a layer that held the rest was replaced."))
    return Entry([pieces[part] for part in sorted(pieces)], origin.dtype, origin.is_constant)


def _by_table(module: nnx.Module, framework: Framework) -> Iterator[tuple[str, Entry]]:
    loaded = collections.defaultdict[str, list[tuple[str, tuple[Outline, ...]]]](list)
    for prefix, node in walk(module):
        record: Loaded | None = getattr(node, "_loaded", None)
        for slot_name, form, outlines in record.slots if record and record.framework == framework else ():
            loaded[prefix + slot_name].append((form, tuple(o._replace(name=prefix + o.name) for o in outlines)))

    for slot in filter(_is_new, module_slots(module, framework)):
        count = len(slot.variables)
        pieces = [Piece(variable, slot.layout, Part(0, i, count)) for i, variable in enumerate(slot.variables)]
        for form, outlines in loaded[slot.name]:
            spelling = (form, outlines, slot.output_axis) if len(outlines) > 1 else None
            yield outlines[0].name, Entry(pieces, outlines[0].dtype, spelling=spelling)
        for name in () if loaded[slot.name] else (slot.name, *slot.twins):
            yield name, Entry(pieces, slot.variables[0].get_value().dtype.name)


def _is_new(slot: Slot) -> bool:
    return bool(slot.variables) and all(
        hasattr(variable.get_value(), "dtype") and variable.get_metadata().get("origin", True) is True
        for variable in slot.variables
    )
