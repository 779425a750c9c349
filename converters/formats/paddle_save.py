"""`paddle.save`: a pickle of NumPy arrays."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from converters.common.errors import ConversionError
from converters.formats import pickles
from converters.formats.checkpoint import Checkpoint
from converters.formats.pickles import PickledArray

NAME_TABLE = "StructuredToParameterName@@"
_CUT_ARRAYS = "UnpackBigParamInfor@@"


def _refuse_torch(*_: Any) -> None:
    raise ConversionError("it holds PyTorch tensors but was written by `pickle.dump`; write it with `torch.save`")


def _join_cut_arrays(state: dict) -> None:
    """Protocols 2 and 3 store an array of over 1 GiB as slices."""
    for name, record in state.pop(_CUT_ARRAYS, {}).items():
        state[name] = PickledArray()
        slices = [state.pop(part).value for part in record["slices"]]
        state[name].value = np.concatenate(slices).reshape(record["OriginShape"])


def read(path: Path) -> Checkpoint:
    with path.open("rb") as stream:
        root = pickles.unpickle(stream, {"torch.storage._load_from_bytes": _refuse_torch})
    by_paddle = False

    def as_tensor(node: Any) -> np.ndarray | None:
        nonlocal by_paddle
        match node:
            case tuple((str(), PickledArray(value=value))):  # a nested tensor, with its internal name
                by_paddle = True
                return value
        return node.value if isinstance(node, PickledArray) else None

    def children(node: Any) -> Iterable[tuple[Any, Any]]:
        nonlocal by_paddle
        if isinstance(node, dict):
            by_paddle |= NAME_TABLE in node
            _join_cut_arrays(node)
        return pickles.children(node)

    tensors = pickles.find_tensors(root, as_tensor, children)
    if not by_paddle:  # anyone can pickle arrays, so their layout is unknown
        return Checkpoint(tensors, "pickle")
    return Checkpoint({name: restore_bfloat16(array) for name, array in tensors.items()}, "paddle-pickle", "paddle")


def restore_bfloat16(array: np.ndarray) -> np.ndarray:
    """Paddle hands bfloat16 to NumPy as uint16."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
