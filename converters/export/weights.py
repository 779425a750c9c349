"""`export_weights`: a module's weights as its source's state dict."""

import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype

from converters.adapters.merging import with_merged_adapters
from converters.common.errors import ConversionError, printable
from converters.common.frameworks import Framework
from converters.common.processes import gather, write_once
from converters.export import files
from converters.export.paddle_names import program_name
from converters.export.rounding import for_export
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
    if source and source.program.records and not source.program.structured_names:
        # Paddle will look these up by its variables' names, and passes over any other in silence.
        known = {spec.name for spec in source.program.records}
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
    whole = entry.join([gather(piece.variable.get_value()) for piece in entry.pieces])
    origin = origin_of(entry.pieces[0].variable)
    if origin and origin.rounding and origin.rounding.stored_as:  # the source's file has the integers
        return {name: np.asarray(origin.rounding.integers(jnp.asarray(whole))).astype(origin.rounding.stored_as)}
    if entry.spelling is None:
        return {name: for_export(name, whole, entry.dtype, dtype)}
    form, specs, output_axis = entry.spelling
    parts = reparametrized.split(form, whole, [spec.shape for spec in specs], output_axis)
    return {o.name: for_export(o.name, part, o.dtype, dtype) for o, part in zip(specs, parts, strict=True)}
