"""Paddle's tensor records, which have no names: one to a file, or many end to end in a `.pdiparams`."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import ml_dtypes
import numpy as np

from converters.common.errors import ConversionError
from converters.formats import paddle_proto
from converters.formats.checkpoint import Checkpoint, check_fits, next_tensor
from converters.formats.mapping import map_file

DTYPES = {
    0: np.bool_, 1: np.int16, 2: np.int32, 3: np.int64, 4: np.float16, 5: np.float32, 6: np.float64,
    20: np.uint8, 21: np.int8, 22: ml_dtypes.bfloat16, 23: np.complex64, 24: np.complex128,
}  # fmt: skip


def dtype_name(code: int) -> str:
    return np.dtype(DTYPES[code]).name if code in DTYPES else f"type {code}"


def dtype_code(dtype: np.dtype | type) -> int:
    return next(code for code, known in DTYPES.items() if np.dtype(known) == dtype)


def is_record(head: bytes) -> bool:
    """A zero version, no LoD levels, another zero version, a length, and the tag of a `TensorDesc`'s first field."""
    return head[:16] == bytes(16) and head[20:21] == b"\x08"


def _read_record(stream: IO[bytes], mapped: np.ndarray | None) -> np.ndarray:
    def take(shape: tuple[int, ...], dtype: type | str, mapped: np.ndarray | None = None) -> np.ndarray:
        remaining = os.fstat(stream.fileno()).st_size - stream.tell()
        check_fits("a tensor", math.prod(shape) * np.dtype(dtype).itemsize, remaining)
        return next_tensor(stream, mapped, shape, dtype)

    *zeros, length = take((5,), "<i4").tolist()
    if any(zeros):
        raise ConversionError("a tensor record has a version or LoD levels that no saved weight has")
    description = paddle_proto.parse("TensorDesc", take((length,), np.uint8).tobytes())
    if description.data_type not in DTYPES:
        raise ConversionError(f"Paddle's data type {description.data_type} is not supported")
    return take(tuple(description.dims), DTYPES[description.data_type], mapped)


def read_records(path: Path) -> list[np.ndarray]:
    with path.open("rb") as stream:
        mapped = map_file(stream)
        records = [_read_record(stream, mapped)]
        while stream.peek(1):
            records.append(_read_record(stream, mapped))
    return records


def write_records(records: Iterable[np.ndarray], path: Path) -> None:
    with path.open("wb") as stream:
        for record in records:
            description = paddle_proto.message_class("TensorDesc")(
                data_type=dtype_code(record.dtype), dims=record.shape
            )
            header = description.SerializeToString()
            stream.writelines([np.array([0, 0, 0, 0, len(header)], "<i4").tobytes(), header, record.tobytes()])


def read_variables(paths: Iterable[Path]) -> Checkpoint:
    """One variable from each file, under the file's name."""
    tensors = {}
    for path in paths:
        records = read_records(path)
        if len(records) != 1:
            raise ConversionError(
                f"{path.name!r} holds {len(records)} Paddle tensors without their names, which only its program has; "
                "put the `.pdmodel` or `.json` beside it, under the same prefix"
            )
        tensors[path.name] = records[0]
    return Checkpoint(tensors, "paddle-vars", "paddle")
