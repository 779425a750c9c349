"""safetensors."""

import math
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from converters.common.errors import ConversionError
from converters.common.frameworks import Framework
from converters.formats.checkpoint import Checkpoint, next_tensor
from converters.formats.mapping import map_file

DTYPES = {
    "BOOL": np.bool_, "U8": np.uint8, "U16": np.uint16, "U32": np.uint32, "U64": np.uint64,
    "I8": np.int8, "I16": np.int16, "I32": np.int32, "I64": np.int64, "C64": np.complex64,
    "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz, "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}  # fmt: skip
_FRAMEWORKS: dict[str | None, Framework] = {"pt": "torch", "pd": "paddle", "paddle": "paddle"}


def read(path: Path) -> Checkpoint:
    specs = {}
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        for name in file.offset_keys():
            entry = file.get_slice(name)
            if entry.get_dtype() not in DTYPES:
                raise ConversionError(f"tensor {name!r} has the dtype {entry.get_dtype()}, which is not supported")
            specs[name] = tuple(entry.get_shape()), np.dtype(DTYPES[entry.get_dtype()])
    # The library has checked that the tensors tile the end of the file. Its own reader would map the file and copy
    # from the map, which doubles the peak memory.
    with path.open("rb") as stream:
        stream.seek(-sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs.values()), os.SEEK_END)
        mapped = map_file(stream)
        tensors = {name: next_tensor(stream, mapped, *spec) for name, spec in specs.items()}
    aliases = {dropped: kept for dropped, kept in metadata.items() if dropped != "format" and kept in tensors}
    return Checkpoint(tensors, "safetensors", _FRAMEWORKS.get(metadata.get("format")), aliases)
