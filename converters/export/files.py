"""Writes tensors in the formats that PyTorch and Paddle read."""

import json
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from converters.common.errors import ConversionError, printable
from converters.common.frameworks import Framework
from converters.common.lazy import LazyArray
from converters.common.processes import gather
from converters.export.replacing import replacing
from converters.export.rounding import check_fits_program
from converters.formats import paddle_tensors, safetensors_file
from converters.formats.paddle_save import NAME_TABLE
from converters.graph.provenance import Source

Tensors = Mapping[str, np.ndarray]
LazyTensors = Mapping[str, LazyArray | np.ndarray]

_CODES = {np.dtype(dtype): code for code, dtype in safetensors_file.DTYPES.items()}


def gathered(tensors: LazyTensors) -> dict[str, np.ndarray]:
    return {name: gather(tensor) for name, tensor in tensors.items()}


def write(tensors: LazyTensors, path: Path, framework: Framework, source: Source | None) -> None:
    suffixes = (".safetensors", ".pdparams", ".pdiparams") if framework == "paddle" else (".safetensors",)
    if path.suffix not in suffixes:
        raise ValueError(f"For {framework}, `path` must end in {' or '.join(suffixes)}, but is {path.name!r}.")
    with replacing(path) as partial:
        if path.suffix == ".safetensors":
            write_safetensors(tensors, partial, framework)
        elif path.suffix == ".pdparams":
            _write_state_dict(_as_state_dict(gathered(tensors), source), partial)
        else:
            paddle_tensors.write_records(_records(gathered(tensors), source), partial)


def write_safetensors(tensors: LazyTensors, path: Path, framework: Framework) -> None:
    stream_safetensors(tensors, path, {"format": {"torch": "pt", "paddle": "pd"}[framework]})


def stream_safetensors(tensors: LazyTensors, path: Path, metadata: Mapping[str, str]) -> None:
    """Gathers and writes one tensor at a time. The library's own writer needs them all at once."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # so that each is aligned
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _CODES:
            raise ConversionError(printable(f"safetensors cannot store {name!r}, which is {tensor.dtype}."))
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            stream.write(gather(tensors[name]).ravel().view(np.uint8).data)


def _as_state_dict(tensors: Tensors, source: Source | None) -> Tensors:
    """A program has other names for its weights than its layer, whose `set_state_dict` skips those in silence."""
    if source is None or not source.program.records:
        return tensors
    if not (names := dict(source.program.structured_names)):
        warnings.warn(
            "The model had no `.pdiparams.info`, so the keys of this `.pdparams` are the program's variable names, "
            "such as `linear_0.w_0`, and not the layer's attribute paths. Load it with `set_state_dict(state, "
            "use_structured_name=False)`.",
            stacklevel=4,
        )
    return {names.get(name, name): array for name, array in tensors.items()}


def _write_state_dict(tensors: Tensors, path: Path) -> None:
    state = {name: a.view(np.uint16) if a.dtype == ml_dtypes.bfloat16 else a for name, a in tensors.items()}
    with path.open("wb") as stream:
        pickle.dump(state | {NAME_TABLE: {name: name for name in state}}, stream, protocol=4)


def _records(tensors: Tensors, source: Source | None) -> list[np.ndarray]:
    if source is None or not source.program.records:
        raise ConversionError(
            "A `.pdiparams` holds the weights of a Paddle program, and this model did not come from a program's file. "
            "Write a `.pdparams` instead."
        )
    if source.program.is_encoded:
        raise ConversionError(
            "This model's program is fused for the XPU, and holds the scales of its int16 weights. Convert and "
            "fine-tune the unfused program, and run Paddle-Lite's optimizer on the result."
        )
    if lost := [o.name for o in source.program.records if o.name not in tensors or tensors[o.name].shape != o.shape]:
        raise ConversionError(
            printable(
                f"The program needs {lost}, whose layers were replaced or resized. A `.pdiparams` must have the same "
                "tensors as the original. Use `export_paddle`, which writes the program too."
            )
        )
    for spec in source.program.records:
        check_fits_program(spec.name, tensors[spec.name], spec.dtype)
    return [tensors[spec.name].astype(spec.dtype, copy=False) for spec in source.program.records]
