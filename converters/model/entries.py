"""The layout table, read backwards: the source's tensors that a module's Variables make up, and their names."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from converters.common.errors import ConversionError, printable
from converters.common.frameworks import Framework
from converters.common.trees import walk
from converters.graph.provenance import Source, TensorSpec, UnusedTensor
from converters.graph.units import WHOLE, Part
from converters.graph.variables import Origin, origin_of
from converters.layouts import module_slots
from converters.layouts.slots import Layout, Slot
from converters.model.interface import load_record_of, set_unused_tensors, source_of, unused_tensors_of


class HeldPart(NamedTuple):
    """A Variable that holds a source tensor, or a part of one."""

    variable: nnx.Variable
    layout: Layout
    part: Part


@dataclasses.dataclass
class Entry:
    """A tensor of the source, and the Variables that it is made of."""

    pieces: list[HeldPart]
    dtype: str
    is_constant: bool = False
    spelling: tuple[str, tuple[TensorSpec, ...], int] | None = None
    """If the source splits it, as weight norm does: how, into which tensors, and its axis of outputs."""

    @property
    def shape(self) -> tuple[int, ...]:
        """In the source's layout. It reads no values."""
        variable, layout, part = self.pieces[0]
        blank = np.broadcast_to(np.zeros((), variable.dtype), variable.shape)
        shape = list(layout.to_source(blank).shape)
        if len(self.pieces) > 1:
            shape[part.axis] *= len(self.pieces)
        return tuple(shape)

    def join(self, arrays: list[np.ndarray]) -> np.ndarray:
        """From one array for each piece, laid out as its Variable."""
        parts = [piece.layout.to_source(array) for piece, array in zip(self.pieces, arrays, strict=True)]
        return np.array(np.concatenate(parts, self.pieces[0].part.axis) if len(parts) > 1 else parts[0], order="C")


def unused_tensors(module: nnx.Module, framework: Framework) -> Iterator[tuple[str, UnusedTensor]]:
    """The tensors that came with the source or with a checkpoint, and that no Variable holds, with their names."""
    yield from unused_in_conversion(module)
    for prefix, node in walk(module):
        if (record := load_record_of(node)) and record.framework == framework:
            yield from ((prefix + tensor.spec.name, tensor) for tensor in record.unused)


def unused_in_conversion(module: nnx.Module) -> Iterator[tuple[str, UnusedTensor]]:
    for prefix, root, node in _nodes(module):
        for tensor in unused_tensors_of(node):
            yield (prefix if tensor.is_local else root) + tensor.spec.name, tensor


def replace_unused_tensors(module: nnx.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Gives new values to those of a converted model's unused tensors that have these names."""
    for prefix, root, node in _nodes(module):
        tensors = list(unused_tensors_of(node))
        for index, (spec, _, is_local) in enumerate(tensors):
            if (name := (prefix if is_local else root) + spec.name) in arrays:
                tensors[index] = UnusedTensor.of(spec.name, arrays[name], is_local)
                set_unused_tensors(node, tuple(tensors))


def _nodes(module: nnx.Module) -> Iterator[tuple[str, str, Any]]:
    """As `walk`, with the path of the whole converted model that each node lies in."""
    roots = [""]
    for prefix, node in walk(module):
        roots = [root for root in roots if prefix.startswith(root)]
        if source_of(node) is not None:
            roots.append(prefix)
        yield prefix, roots[-1], node


def entries(module: nnx.Module, framework: Framework) -> dict[str, Entry]:
    """The source's tensors by the names that they have now, which follow from where their Variables are."""
    slots = list(filter(_is_named_by_place, module_slots(module, framework)))
    in_slots = {id(variable) for slot in slots for variable in slot.variables}
    with_own_name = collections.defaultdict[str, list[tuple[nnx.Variable, Origin]]](list)
    in_program: dict[str, Origin] = {}
    for prefix, root, node in _nodes(module):
        if source := source_of(node):
            in_program |= _variables_of_program(source, prefix)
        if not isinstance(node, nnx.Variable):
            continue
        origin = origin_of(node)
        if origin and origin.framework != framework:
            raise ConversionError(
                f"This model came from {origin.framework}, so its weights can be exported only for {origin.framework}."
            )
        if origin and origin.name:
            place = in_program.get(prefix, origin)
            for name in (place.name, *place.aliases):
                with_own_name[root + name].append((node, origin))
        elif isinstance(node, nnx.Param) and id(node) not in in_slots and _follows_place(node):
            raise ConversionError(
                printable(
                    f"`{prefix.removesuffix('.')}` has no name in the source. It was shared with another layer, and "
                    "only one of the two has been replaced. Give both places the same weight."
                )
            )
    found = dict(_entries_of_slots(module, slots, framework))
    for name, held in with_own_name.items():
        if name not in found:  # a layer that took the place of one that is still shared elsewhere
            found[name] = entry_by_origin(name, held)
    return found


def names_by_variable(module: nnx.Module) -> dict[int, list[str]]:
    """For each Variable's id, its names in the source's state dict, or in PyTorch's if there is no source."""
    origins = (origin_of(node) for _, node in walk(module) if isinstance(node, nnx.Variable))
    framework: Framework = next((origin.framework for origin in origins if origin), "torch")
    names = collections.defaultdict[int, list[str]](list)
    for slot in filter(_is_named_by_place, module_slots(module, framework)):
        for variable in slot.variables:
            names[id(variable)] += [slot.name, *slot.twins]
    for _, root, node in _nodes(module):
        if isinstance(node, nnx.Variable) and (origin := origin_of(node)) and origin.name:
            names[id(node)] = [root + name for name in (origin.name, *origin.aliases)]
    return names


def _variables_of_program(source: Source, prefix: str) -> dict[str, Origin]:
    """By path, the variable of a Paddle program that was put there. A layer that is moved there takes its name."""
    return {
        prefix + f"{layer.path}.{role}.".lstrip("."): origin
        for layer in source.program.layers
        for role, origin in layer.origins
    }


def entry_by_origin(name: str, held: list[tuple[nnx.Variable, Origin]]) -> Entry:
    pieces: dict[Part, HeldPart] = {}
    for variable, origin in held:
        known = pieces.setdefault(origin.part, HeldPart(variable, origin.layout, origin.part))
        if known.variable is not variable and not np.array_equal(known.variable.get_value(), variable.get_value()):
            raise ConversionError(printable(f"Two Variables with different values both come from {name!r}."))
    if len(pieces) > 1:  # attention has cut it up, and the whole is left only for inputs of other shapes
        pieces.pop(WHOLE, None)
    if len(pieces) != next(iter(pieces)).pieces:
        raise _only_a_part(name)
    return Entry([pieces[part] for part in sorted(pieces)], origin.dtype, origin.is_constant)


def _only_a_part(name: str) -> ConversionError:
    return ConversionError(
        printable(
            f"Only a part of {name!r} is left. That tensor was split between several layers, and one of them was "
            "replaced by a layer of another form."
        )
    )


def _entries_of_slots(module: nnx.Module, slots: list[Slot], framework: Framework) -> Iterator[tuple[str, Entry]]:
    loaded = collections.defaultdict[str, list[tuple[str, tuple[TensorSpec, ...]]]](list)
    for prefix, node in walk(module):
        record = load_record_of(node)
        for slot_name, form, specs in record.slots if record and record.framework == framework else ():
            loaded[prefix + slot_name].append((form, tuple(o._replace(name=prefix + o.name) for o in specs)))

    for slot in slots:
        count = len(slot.variables)
        pieces = [HeldPart(variable, slot.layout, Part(0, i, count)) for i, variable in enumerate(slot.variables)]
        origin = next(filter(None, map(origin_of, slot.variables)), None)
        if origin and (origin.part.pieces > count or len({variable.shape for variable in slot.variables}) > 1):
            raise _only_a_part(slot.name)
        if origin:
            yield from ((name, Entry(pieces, origin.dtype, origin.is_constant)) for name in (slot.name, *slot.twins))
        elif loaded[slot.name]:
            for form, specs in loaded[slot.name]:
                spelling = (form, specs, slot.output_axis) if len(specs) > 1 else None
                yield specs[0].name, Entry(pieces, specs[0].dtype, spelling=spelling)
        else:
            dtype = slot.variables[0].get_value().dtype.name
            yield from ((name, Entry(pieces, dtype)) for name in (slot.name, *slot.twins))


def _is_named_by_place(slot: Slot) -> bool:
    return bool(slot.variables) and all(map(_follows_place, slot.variables))


def _follows_place(variable: nnx.Variable) -> bool:
    """Not for one that has a name of its own, or that only the conversion needs."""
    if not hasattr(variable.get_value(), "dtype"):
        return False
    origin = origin_of(variable)
    return not origin.name if origin else "origin" not in variable.get_metadata()
