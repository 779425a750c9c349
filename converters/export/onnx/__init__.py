"""`export_onnx`. Most other files need the `onnx` extra, and are imported only when it is called."""

import importlib.util
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from converters.adapters.merging import with_merged_adapters
from converters.common.errors import ConversionError, ConversionWarning
from converters.common.processes import write_from_one_device
from converters.export.onnx import recurrent_call
from converters.layouts import is_abstract
from fusedops.recurrent import GRU, LSTM, SimpleRNN

try:
    import onnx
except ModuleNotFoundError:
    onnx = None  # type: ignore[assignment]  # `from converters import *` must work without the extra

OLDEST_OPSET = 7


def export_onnx(
    layer: nnx.Module,
    path: str | os.PathLike[str],
    *example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    check: bool = False,
    dynamic: bool = True,
    opset: int = 14,
    max_opset: int | None = None,
    signed_weights: bool = False,
    lengths: bool = False,
    state: bool = False,
) -> None:
    """Writes a model as an ONNX file, in eval mode. It needs the `onnx` extra, but neither PyTorch nor Paddle.

    Args:
      layer: a converted model, or any module that `jit` can trace. An `LSTM`, a `GRU` or a `SimpleRNN` needs no example
        inputs: its file takes `x`, and returns `y`, `h` and, for an LSTM, `c`.
      path: the file to write. Weights over 2 GB go into a second file, whose name has `.data` added. If the export
        fails, an existing file is left intact.
      *example_inputs: inputs to call the model with. Each array becomes an input of the file, and a `Ragged` becomes
        two. Any other argument is fixed at its value.
      example_kwargs: more example inputs, by name.
      check: whether to compare onnxruntime's outputs with the model's before the file is written, on the example and at
        larger sizes.
      dynamic: whether the file accepts other sizes on each axis that the model lets vary. If False, all sizes are fixed
        at those of the example.
      opset: the version of ONNX's operator set. The file gets at least 14, and a higher version if it needs one.
      max_opset: the highest version that your runtime supports. Newer operators, such as `Attention` from version 23,
        are then expressed with older ones.
      signed_weights: whether to store a quantised model's weights as int8 instead of uint8. That is faster on Arm and
        on x86 CPUs with VNNI, but gives wrong results in onnxruntime on x86 CPUs without VNNI.
      lengths: for a recurrent layer without example inputs, whether the file takes the lengths of the sequences, as
        int32.
      state: for such a layer, whether the file takes an initial state, as `h0` and, for an LSTM, `c0`. Otherwise the
        state starts at zero.

    Warns:
      ConversionWarning: if the file supports fewer input sizes than the model does. It raises an error on the others.

    Raises:
      ConversionError: if the model uses something that ONNX cannot express, or the check fails.

    Examples:
      >>> import onnxruntime
      >>> model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
      >>> converters.export_onnx(model, "model.onnx", np.ones((4, 3), np.float32), check=True)
      >>> [(x.name, x.shape) for x in onnxruntime.InferenceSession("model.onnx").get_inputs()]
      [('inputs', ['inputs_dim0', 3])]
    """
    has_examples = bool(example_inputs or example_kwargs)
    _require("onnx", "onnx_ir", *(["onnxruntime"] if check else []))
    max_opset = _check_opsets(opset, max_opset)
    _check_model(layer, has_examples)
    if has_examples and (lengths or state):
        raise ConversionError("`lengths` and `state` apply without example inputs. Pass examples of them instead.")

    from converters.export.onnx.whole_model import Options, export_model

    if not has_examples:
        example_kwargs = recurrent_call.example_inputs(layer, lengths=lengths, state=state)  # type: ignore[arg-type]
        layer = recurrent_call.RecurrentCall(layer)  # type: ignore[arg-type]
    options = Options(opset=opset, max_opset=max_opset, signed_weights=signed_weights)
    caveats: list[str] = []

    def write(layer: Any, examples: tuple[tuple, Mapping[str, Any]]) -> None:
        caveats.extend(export_model(layer, Path(path).resolve(), *examples, options, dynamic=dynamic, check=check))

    layer = with_merged_adapters(layer)
    write_from_one_device(layer, (example_inputs, example_kwargs or {}), write)
    for caveat in caveats:
        warnings.warn(caveat, ConversionWarning, stacklevel=2)


def _require(*packages: str) -> None:
    for package in packages:
        if onnx is None or importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f'`export_onnx` needs {package}: pip install "fusedops[onnx]"', name=package)


def _check_opsets(opset: int, max_opset: int | None) -> int:
    """Returns the highest opset that the file may have."""
    newest = onnx.defs.onnx_opset_version()
    if opset not in range(OLDEST_OPSET, newest + 1):
        raise ConversionError(f"`opset` must be between {OLDEST_OPSET} and {newest}, but is {opset!r}.")
    lowest = max(opset, 14)
    if max_opset is not None and not (isinstance(max_opset, int) and max_opset >= lowest):
        raise ConversionError(f"`max_opset` must be at least {lowest}, but is {max_opset!r}.")
    return min(max_opset or newest, newest)


def _check_model(layer: Any, has_examples: bool) -> None:
    if not isinstance(layer, nnx.Module) or not callable(layer):
        raise ConversionError(
            f"`export_onnx` takes a Flax NNX module that can be called, but got a {type(layer).__name__}. Convert a "
            "file or another framework's module with `load_model` first."
        )
    if not has_examples and not isinstance(layer, LSTM | GRU | SimpleRNN):
        raise ConversionError(
            f"Only a fusedops.LSTM, GRU or SimpleRNN exports without example inputs, but `export_onnx` got a "
            f"{type(layer).__name__}. Pass what you would call it with, as in `export_onnx(model, path, x)`."
        )
    if any(isinstance(node, nnx.Param) and is_abstract(node) for _, node in nnx.iter_graph(layer)):
        raise ConversionError("This layer has shapes but no weights yet. Call `load_weights` first.")
