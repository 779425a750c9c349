"""Lets `load_model` leave a large file's tensors on disk until each is copied to its device.

A reader then returns read-only views of the file's memory map. They cost no memory until they are read, and whoever
reads one through `in_chunks` gives its pages back as it goes. `read_checkpoint` never maps, because its arrays must
outlive the file.
"""

import contextlib
import contextvars
import mmap
import os
from collections.abc import Iterator
from types import EllipsisType
from typing import IO, Any

import numpy as np

SMALLEST_MAPPED = 2**23
"""In bytes. Each map holds its file open, and a Paddle model may have thousands of small ones."""
CHUNK = 2**22

_may_map = contextvars.ContextVar("may_map", default=False)


@contextlib.contextmanager
def mapping_files() -> Iterator[None]:
    # Windows cannot give pages back, and would refuse to delete a file that is mapped.
    token = _may_map.set(hasattr(mmap, "MADV_DONTNEED"))
    try:
        yield
    finally:
        _may_map.reset(token)


def map_file(stream: IO[bytes]) -> np.ndarray | None:
    """All bytes of the file, or None if it is to be read in the usual way."""
    if not _may_map.get():
        return None
    try:
        if os.fstat(stream.fileno()).st_size < SMALLEST_MAPPED:
            return None
        return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except (OSError, ValueError):  # it is in memory already, or its file system has no maps
        return None


def in_chunks(array: np.ndarray) -> Iterator[tuple[slice, ...] | EllipsisType]:
    """Indices that cover `array` in the order of its memory. If it is mapped, one chunk at a time is in memory."""
    if array.nbytes <= CHUNK:
        yield ...
        give_back(array)
        return
    outermost = max(range(array.ndim), key=lambda axis: abs(array.strides[axis]) * (array.shape[axis] > 1))
    length = array.shape[outermost]
    step = max(1, length * CHUNK // array.nbytes)
    for start in range(0, length, step):
        yield (slice(None),) * outermost + (slice(start, start + step),)
        give_back(array)


def is_mapped(array: np.ndarray) -> bool:
    return _map_behind(array) is not None


def _map_behind(array: np.ndarray) -> mmap.mmap | None:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) else None


def give_back(array: np.ndarray) -> None:
    """Nothing is lost: a page that is needed again comes from the file again."""
    if (owner := _map_behind(array)) is not None:
        with contextlib.suppress(OSError):  # the process has locked its memory
            owner.madvise(mmap.MADV_DONTNEED)
