"""`export_weights`: the layout table, read backwards."""

import collections
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype

from converters.adapters.merging import with_merged_adapters
from converters.effective import effective_value
from converters.errors import ConversionError, printable
from converters.export import files
from converters.export.paddle_names import program_name
from converters.export.rounding import for_export
from converters.frameworks import Framework
from converters.graph.units import WHOLE, Part
from converters.interface import load_record_of, source_of, unused_tensors_of
from converters.layouts import is_abstract, module_slots, reparametrized
from converters.layouts.slots import Layout, Slot
from converters.processes import gather, write_once
from converters.provenance import TensorSpec, UnusedTensor
from converters.runtime.variables import Origin, origin_of
from converters.trees import walk
from fusedops.checks import check_choice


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


def export_weights(
    module: nnx.Module, framework: Framework, path: str | os.PathLike[str] | None = None, *, dtype: Dtype | None = None
) -> dict[str, np.ndarray]:
    """Returns the weights of `module` as a state dict for PyTorch or Paddle.

    The NumPy arrays have the source's names and layouts. Tensors that were loaded but never used are included
    unchanged. A layer that did not come from the source, such as a new head, is named after its path in `module`.
    LoRA adapters are merged into their weights.

    Args:
      module: a converted model, or a module that you wrote.
      framework: "torch" or "paddle".
      path: if given, the weights are also written to this `.safetensors` or `.pdparams` file. For a model that was
        converted from a Paddle program, it can be a `.pdiparams` file for that program. If writing fails, an existing
        file is left intact.
      dtype: the dtype to round the floating-point weights to. By default nothing is rounded: each has the dtype that it
        had in the source if its values still fit in that, and otherwise the dtype that it has in `module`.

    Raises:
      ConversionError: if the weights cannot be expressed in the source's form.

    Examples:
      >>> model = nnx.Dict(fc=nnx.Linear(8, 2, rngs=nnx.Rngs(0)))
      >>> converters.export_weights(model, "torch", "model.safetensors")["fc.weight"].shape
      (2, 8)
    """
    check_choice("framework", framework, ("torch", "paddle"))
    if not isinstance(module, nnx.Module):
        raise TypeError(f"`module` must be an nnx.Module, but is a {type(module).__name__}.")
    module = with_merged_adapters(module)
    found = entries(module, framework)
    if any(entry.is_constant and isinstance(entry.pieces[0].variable, nnx.Param) for entry in found.values()):
        raise ConversionError(
            "The source was frozen with `torch.jit.freeze`, so its weights have no names. Convert it without freezing."
        )
    tensors = {name: for_export(name, x.array, x.spec.dtype, dtype) for name, x in unused_tensors(module, framework)}
    for name, entry in found.items():
        if not entry.is_constant:
            tensors |= tensors_of_entry(name, entry, dtype)
    source = source_of(module)
    if source and source.records and not source.structured_names:
        # Paddle will look these up by its variables' names, and passes over any other in silence.
        known = {spec.name for spec in source.records}
        tensors = {name if name in known else program_name(name, source, tensors): x for name, x in tensors.items()}
    if path is not None:
        write_once(module, lambda: files.write(tensors, Path(path).expanduser(), framework, source))
    return tensors


def tensors_of_entry(name: str, entry: Entry, dtype: Dtype | None) -> dict[str, np.ndarray]:
    if any(is_abstract(piece.variable) for piece in entry.pieces):
        raise ConversionError(
            printable(
                f"{name!r} is abstract, as after `nnx.eval_shape`, so it has no values to export. Load its weights "
                "first."
            )
        )
    whole = entry.join([gather(effective_value(piece.variable)) for piece in entry.pieces])
    origin = origin_of(entry.pieces[0].variable)
    if origin and origin.rounding and origin.rounding.stored_as:  # the source's file has the integers
        return {name: np.asarray(origin.rounding.integers(jnp.asarray(whole))).astype(origin.rounding.stored_as)}
    if entry.spelling is None:
        return {name: for_export(name, whole, entry.dtype, dtype)}
    form, specs, output_axis = entry.spelling
    parts = reparametrized.split(form, whole, [spec.shape for spec in specs], output_axis)
    return {o.name: for_export(o.name, part, o.dtype, dtype) for o, part in zip(specs, parts, strict=True)}


def unused_tensors(module: nnx.Module, framework: Framework) -> Iterator[tuple[str, UnusedTensor]]:
    for prefix, root, node in _nodes(module):
        for tensor in unused_tensors_of(node):
            yield root + tensor.spec.name, tensor
        if (record := load_record_of(node)) and record.framework == framework:
            for tensor in record.unused:
                yield prefix + tensor.spec.name, tensor


def _nodes(module: nnx.Module) -> Iterator[tuple[str, str, object]]:
    """As `walk`, with the path of the whole converted model that each node lies in."""
    roots = [""]
    for prefix, node in walk(module):
        roots = [root for root in roots if prefix.startswith(root)]
        if source_of(node) is not None:
            roots.append(prefix)
        yield prefix, roots[-1], node


def entries(module: nnx.Module, framework: Framework) -> dict[str, Entry]:
    """Converted Variables know where they came from. The table names all others."""
    converted = collections.defaultdict[str, list[tuple[nnx.Variable, Origin]]](list)
    for _, root, node in _nodes(module):
        if isinstance(node, nnx.Variable) and (origin := origin_of(node)):
            if origin.framework != framework:
                raise ConversionError(
                    f"This model came from {origin.framework}, so its weights can be exported only for "
                    f"{origin.framework}."
                )
            for name in (origin.name, *origin.aliases):
                converted[root + name].append((node, origin))
    found = dict(_by_table(module, framework))
    for name, held in converted.items():
        if name not in found:  # a layer that took the place of one that is still shared elsewhere
            found[name] = entry_by_origin(name, held)
    return found


def entry_by_origin(name: str, held: list[tuple[nnx.Variable, Origin]]) -> Entry:
    pieces: dict[Part, HeldPart] = {}
    for variable, origin in held:
        known = pieces.setdefault(origin.part, HeldPart(variable, origin.layout, origin.part))
        if known.variable is not variable and not np.array_equal(known.variable.get_value(), variable.get_value()):
            raise ConversionError(printable(f"Two Variables with different values both come from {name!r}."))
    if len(pieces) > 1:  # attention has cut it up, and the whole is left only for inputs of other shapes
        pieces.pop(WHOLE, None)
    if len(pieces) != next(iter(pieces)).pieces:
        raise ConversionError(
            printable(
                f"Only a part of {name!r} is left. That tensor was split between several layers, and one of them was "
                "replaced."
            )
        )
    return Entry([pieces[part] for part in sorted(pieces)], origin.dtype, origin.is_constant)


def _by_table(module: nnx.Module, framework: Framework) -> Iterator[tuple[str, Entry]]:
    loaded = collections.defaultdict[str, list[tuple[str, tuple[TensorSpec, ...]]]](list)
    for prefix, node in walk(module):
        record = load_record_of(node)
        for slot_name, form, specs in record.slots if record and record.framework == framework else ():
            loaded[prefix + slot_name].append((form, tuple(o._replace(name=prefix + o.name) for o in specs)))

    for slot in filter(_is_new, module_slots(module, framework)):
        count = len(slot.variables)
        pieces = [HeldPart(variable, slot.layout, Part(0, i, count)) for i, variable in enumerate(slot.variables)]
        for form, specs in loaded[slot.name]:
            spelling = (form, specs, slot.output_axis) if len(specs) > 1 else None
            yield specs[0].name, Entry(pieces, specs[0].dtype, spelling=spelling)
        for name in () if loaded[slot.name] else (slot.name, *slot.twins):
            yield name, Entry(pieces, slot.variables[0].get_value().dtype.name)


def _is_new(slot: Slot) -> bool:
    return bool(slot.variables) and all(
        hasattr(variable.get_value(), "dtype") and variable.get_metadata().get("origin", True) is True
        for variable in slot.variables
    )
