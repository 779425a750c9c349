"""The first form of `torch.save`: a tar with the storages, the tensors and the pickle as three members."""

import contextlib
import struct
import tarfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from converters.common.errors import ConversionError
from converters.formats.checkpoint import Checkpoint, check_fits, read_into
from converters.formats.pickles import unpickle
from converters.formats.torch_objects import GLOBALS, Tensor, find_tensors, storage_dtype, strided_view

_MEMBERS = ("storages", "tensors", "pickle")


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def is_checkpoint(path: Path) -> bool:
    with contextlib.suppress(tarfile.TarError), tarfile.open(path, "r:") as archive:
        first = archive.next()
        return first is not None and first.name in ("sys_info", *_MEMBERS)
    return False


def read(path: Path) -> Checkpoint:
    with tarfile.open(path, "r:") as archive:
        storages = _storages(_open(archive, "storages"), path.stat().st_size)
        tensors = _tensors(_open(archive, "tensors"), storages)

        def load(pid: Any) -> Any:
            # A tuple is a module's class, with its source code.
            return pid[0] if isinstance(pid, tuple) else tensors.get(int(pid))

        root = unpickle(_open(archive, "pickle"), GLOBALS, load)
    return Checkpoint(find_tensors(root), "torch-tar", "torch")


def _open(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    if name not in archive.getnames() or not archive.getmember(name).isfile():
        raise ConversionError(f"the archive lacks its member {name!r}")
    stream = archive.extractfile(name)
    assert stream is not None
    return stream


def _integers(stream: IO[bytes], count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", stream.read(8 * count))


def _storages(stream: IO[bytes], available: int) -> dict[int, np.ndarray]:
    storages = {}
    for _ in range(unpickle(stream)):
        key, _device, kind = unpickle(stream, GLOBALS)
        (size,), dtype = _integers(stream, 1), storage_dtype(kind)
        check_fits("a storage", size * dtype.itemsize, available - stream.tell())
        storages[int(key)] = read_into(stream, np.empty(size, dtype))
    for key, root, offset, size in unpickle(stream):  # storages that are views of others
        storages[int(key)] = storages[int(root)][offset : offset + size]
    return storages


def _tensors(stream: IO[bytes], storages: dict[int, np.ndarray]) -> dict[int, Tensor]:
    tensors = {}
    for _ in range(unpickle(stream)):
        key, storage, _kind = unpickle(stream, GLOBALS)
        rank, _ = struct.unpack("<II", stream.read(8))  # the second half is padding
        check_fits("a tensor's shape", 8 * rank, 8 * 64)
        shape, strides, (offset,) = _integers(stream, rank), _integers(stream, rank), _integers(stream, 1)
        if storage is None or not rank:  # there were no scalars yet, so this is an empty tensor
            tensors[int(key)] = Tensor(np.empty(0, np.float32))
        else:
            tensors[int(key)] = Tensor(strided_view(storages[int(storage)], offset, shape, strides))
    return tensors
