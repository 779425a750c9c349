"""`torch.save`, in its zip form and in the legacy form before PyTorch 1.6."""

import pickletools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from converters.common.errors import ConversionError
from converters.formats.archives import member_bytes
from converters.formats.checkpoint import Checkpoint, check_fits, read_into
from converters.formats.mapping import map_file
from converters.formats.pickles import Globals, unpickle
from converters.formats.torch_objects import GLOBALS, Storage, find_tensors, storage_dtype

_LEGACY_MAGIC = 119547037146038801333356


class TorchArchive:
    """The members of a PyTorch zip file, by their paths below its one top folder."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        top = archive.namelist()[0].partition("/")[0] + "/"
        self.members = {m.filename.removeprefix(top): m for m in archive.infolist() if m.filename.startswith(top)}
        self._big_endian = "byteorder" in self.members and self.read("byteorder") == b"big"
        self._storages: dict[str, np.ndarray] = {}
        self._mapped = None if self._big_endian or archive.fp is None else map_file(archive.fp)

    @property
    def program(self) -> str | None:
        """Which kind it holds, if it is more than weights."""
        return "torchscript" if "constants.pkl" in self.members else "pt2" if "archive_format" in self.members else None

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self.members:
            raise ConversionError(f"the archive lacks its member {name!r}")
        return self.members[name]

    def read(self, name: str) -> bytes:
        return self.archive.read(self._member(name))

    def storage(self, name: str, dtype: np.dtype) -> np.ndarray:
        """A member as a flat array. Each is read once, so tensors that share it share memory."""
        if name not in self._storages:
            self._storages[name] = member_bytes(self.archive, self._member(name), self._mapped)
            if self._big_endian:
                self._storages[name].view(dtype).byteswap(inplace=True)
        return self._storages[name].view(dtype)

    def unpickle(self, name: str, known: Globals = GLOBALS) -> Any:
        """The object in `<name>.pkl`, whose storages are in the folder `<name>`."""

        def load_storage(pid: tuple) -> Storage:
            _, dtype, key, _, _ = pid
            return Storage(self.storage(f"{name}/{key}", storage_dtype(dtype)))

        with self.archive.open(self._member(f"{name}.pkl")) as stream:
            return unpickle(stream, known, load_storage)


def read_zip(archive: TorchArchive) -> Checkpoint:
    return Checkpoint(find_tensors(archive.unpickle("data")), "torch-zip", "torch")


def is_legacy(head: bytes) -> bool:
    """Whether the file's first pickle is the magic number, in any protocol."""
    try:
        starts = head.startswith((b"\x80", b"L"))
        return starts and any(argument == _LEGACY_MAGIC for _, argument, _ in pickletools.genops(head[:32]))
    except ValueError:
        return False


def read_legacy(path: Path) -> Checkpoint:
    storages: dict[str, np.ndarray] = {}
    unclaimed = path.stat().st_size

    def load_storage(pid: tuple) -> Any:
        nonlocal unclaimed
        if pid[0] == "module":  # a class, and its source code
            return pid[1]
        _, kind, key, _, count, view = pid
        dtype = storage_dtype(kind)
        if key not in storages:
            check_fits("a storage", count * dtype.itemsize, unclaimed)
            storages[key] = np.empty(count, dtype)
            unclaimed -= storages[key].nbytes
        return Storage(storages[key] if view is None else storages[key][view[1] : view[1] + view[2]])

    with path.open("rb") as stream:
        _magic, _version, _system, root, keys = (unpickle(stream, GLOBALS, load_storage) for _ in range(5))
        if sorted(keys) != sorted(storages):
            raise ConversionError("its list of storages does not match its tensors")
        for key in keys:
            if read_into(stream, np.empty((), "<i8")) != storages[key].size:
                raise ConversionError(f"storage {key!r} does not have the size that its tensors declare")
            read_into(stream, storages[key])
    return Checkpoint(find_tensors(root), "torch-legacy", "torch")
