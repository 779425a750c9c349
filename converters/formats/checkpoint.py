"""What every reader returns, and the limits that all of them keep to."""

import os
from collections.abc import Mapping
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from converters.common.errors import ConversionError
from converters.common.frameworks import Framework

MAX_EXPANSION = 100
_ALWAYS_ALLOWED = 2**30
_CHUNK = 2**24


class Checkpoint(dict[str, np.ndarray]):
    """Tensors by dotted path, and what their file says about them."""

    def __init__(
        self,
        tensors: Mapping[str, np.ndarray],
        format: str,
        framework: Framework | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(tensors)
        self.format = format
        self.framework = framework
        self.aliases = dict(aliases or {})
        """Names of tied tensors that the writer left out, each with the name that it kept."""


def read_into(stream: IO[bytes], array: np.ndarray) -> np.ndarray:
    """Fills a contiguous `array` from `stream`, in chunks so that the data is never held twice."""
    view = array.reshape(-1).view(np.uint8).data
    for start in range(0, len(view), _CHUNK):
        chunk = view[start : start + _CHUNK]
        if stream.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
            raise ConversionError("the file ends in the middle of a tensor; it may have been cut short")
    return array


def next_tensor(stream: IO[bytes], mapped: np.ndarray | None, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """The tensor at the stream's position. If its file is `mapped`, that is a view, and nothing is read yet."""
    if mapped is None:
        return read_into(stream, np.empty(shape, dtype))
    view = np.ndarray(shape, dtype, buffer=mapped, offset=stream.tell())
    stream.seek(view.nbytes, os.SEEK_CUR)
    return view


def check_fits(what: str, declared: int, available: int) -> None:
    """Called before allocating, so that a size in a header costs no more memory than the file has bytes."""
    if not 0 <= declared <= available:
        raise ConversionError(
            f"{what} claims {declared:,} bytes but only {available:,} are there; the file is damaged or cut short"
        )


def check_expansion(what: str, size: int, stored: int) -> None:
    """Compression, and views that repeat their storage, can each make a few bytes stand for very many."""
    if size > max(_ALWAYS_ALLOWED, MAX_EXPANSION * stored):
        raise ConversionError(f"{what} would unpack to {size:,} bytes, over {MAX_EXPANSION} times what is stored")
