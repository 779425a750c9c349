"""`export_weights`: a module's weights as its source's state dict."""

import functools
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype

from converters.adapters.merging import with_merged_adapters
from converters.common.errors import ConversionError, printable
from converters.common.frameworks import Framework
from converters.common.lazy import LazyArray
from converters.common.processes import gather, gathered_later, is_sharded, write_once, write_tensors_once
from converters.export import files
from converters.export.paddle_names import program_name
from converters.export.rounding import export_dtype, for_export, rounded
from converters.formats import safetensors_file
from converters.formats.mapping import mapping_files
from converters.graph.variables import origin_of
from converters.layouts import is_abstract, reparametrized
from converters.model.entries import Entry, entries, unused_tensors
from converters.model.interface import source_of
from fusedops.checks import check_choice


def export_weights(
    module: nnx.Module, framework: Framework, path: str | os.PathLike[str] | None = None, *, dtype: Dtype | None = None
) -> dict[str, np.ndarray]:
    """Returns the weights of `module` as a state dict for PyTorch or Paddle.

    The NumPy arrays have the source's names and layouts. Tensors that were loaded but never used are included
    unchanged. Each weight is named after where it is in `module` now, so moved and new layers are exported as
    they stand. LoRA adapters are merged into their weights.

    Args:
      module: a converted model, or a module that you wrote.
      framework: "torch" or "paddle".
      path: if given, the weights are also written to this `.safetensors` or `.pdparams` file. For a model that was
        converted from a Paddle program, it can be a `.pdiparams` file for that program. If writing fails, an existing
        file is left intact. A sharded model goes into a `.safetensors` one tensor at a time. The arrays that you get
        are then read-only maps of that file, and a process that cannot see the file gets none.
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
    tensors, source = lazy_weights(with_merged_adapters(module, lazily=True), framework, dtype), source_of(module)
    if path is None:
        return files.gathered(tensors)
    file = Path(path).expanduser()
    if file.suffix == ".safetensors" and is_sharded(module):
        write_tensors_once(module, tensors, lambda tensors: files.write(tensors, file, framework, source))
        with mapping_files():
            return dict(safetensors_file.read(file)) if file.exists() else {}
    arrays = files.gathered(tensors)
    write_once(module, lambda: files.write(arrays, file, framework, source))
    return arrays


def lazy_weights(module: nnx.Module, framework: Framework, dtype: Dtype | None) -> dict[str, LazyArray]:
    """The state dict of a module without adapters."""
    found = entries(module, framework)
    if any(entry.is_constant and isinstance(entry.pieces[0].variable, nnx.Param) for entry in found.values()):
        raise ConversionError(
            "The source was frozen with `torch.jit.freeze`, so its weights have no names. Convert it without freezing."
        )
    unused = unused_tensors(module, framework)
    tensors = {name: gathered_later(for_export(name, x.array, x.spec.dtype, dtype)) for name, x in unused}
    for name, entry in found.items():
        if not entry.is_constant:
            tensors |= _lazy_tensors_of_entry(name, entry, dtype)
    source = source_of(module)
    if source and source.program.records and not source.program.structured_names:
        # Paddle will look these up by its variables' names, and passes over any other in silence.
        known = {spec.name for spec in source.program.records}
        tensors = {name if name in known else program_name(name, source, tensors): x for name, x in tensors.items()}
    return tensors


def _lazy_tensors_of_entry(name: str, entry: Entry, dtype: Dtype | None) -> dict[str, LazyArray]:
    variable, layout, _ = entry.pieces[0]
    origin = origin_of(variable)
    is_plain = not (entry.spelling or layout.is_complex or (origin and origin.rounding))
    if is_plain and not any(is_abstract(piece.variable) for piece in entry.pieces):
        chosen = export_dtype([piece.variable.get_value() for piece in entry.pieces], entry.dtype, dtype)
        return {name: LazyArray(entry.shape, chosen, lambda: rounded(name, _whole(entry), chosen, dtype is not None))}

    def read(key: str) -> np.ndarray:
        return tensors_of_entry(name, entry, dtype)[key]

    once = tensors_of_entry(name, entry, dtype)  # only this tells their shapes and dtypes
    return {key: LazyArray(x.shape, x.dtype, functools.partial(read, key)) for key, x in once.items()}


def _whole(entry: Entry) -> np.ndarray:
    return entry.join([gather(piece.variable.get_value()) for piece in entry.pieces])


def tensors_of_entry(name: str, entry: Entry, dtype: Dtype | None) -> dict[str, np.ndarray]:
    if any(is_abstract(piece.variable) for piece in entry.pieces):
        raise ConversionError(
            printable(
                f"{name!r} is abstract, as after `nnx.eval_shape`, so it has no values to export. Load its weights "
                "first."
            )
        )
    whole, origin = _whole(entry), origin_of(entry.pieces[0].variable)
    if origin and origin.rounding and origin.rounding.stored_as:  # the source's file has the integers
        return {name: np.asarray(origin.rounding.integers(jnp.asarray(whole))).astype(origin.rounding.stored_as)}
    if entry.spelling is None:
        return {name: for_export(name, whole, entry.dtype, dtype)}
    form, specs, output_axis = entry.spelling
    parts = reparametrized.split(form, whole, [spec.shape for spec in specs], output_axis)
    return {o.name: for_export(o.name, part, o.dtype, dtype) for o, part in zip(specs, parts, strict=True)}
