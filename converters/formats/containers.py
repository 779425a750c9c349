"""The table of containers: how each is told from a file's first bytes, and how it is read."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from converters.common.errors import ConversionError
from converters.formats import (
    npz,
    paddle_save,
    paddle_tensors,
    pt2,
    safetensors_file,
    torch_save,
    torch_tar,
    torchscript,
)
from converters.formats.archives import open_archive
from converters.formats.checkpoint import Checkpoint


class Container(NamedTuple):
    matches: Callable[[bytes], bool]
    read: Callable[[Path], Checkpoint]


def _read_archive(path: Path) -> Checkpoint:
    with open_archive(path) as archive:
        if all(name.endswith(".npy") for name in archive.namelist()):
            return npz.read(archive)
        if (contents := torch_save.TorchArchive(archive)).program:
            return {"torchscript": torchscript.read, "pt2": pt2.read}[contents.program](contents)
        if any(name.endswith("serialized_exported_program.json") for name in archive.namelist()):
            raise ConversionError(pt2.OUTDATED)
        if "data.pkl" not in contents.members:
            raise ConversionError("it is a zip archive, but not one from torch.save or NumPy; unpack it first")
        return torch_save.read_zip(contents)


def _refuse_json(path: Path) -> Checkpoint:
    raise ConversionError("it is JSON, where tensors were expected")


# The first match counts. safetensors leads, as the length at its start can look like any magic number.
CONTAINERS = {
    "safetensors": Container(lambda head: head[4:9] == b"\0\0\0\0{", safetensors_file.read),
    "tar": Container(torch_tar.is_tar, torch_tar.read),
    "zip": Container(lambda head: head.startswith(b"PK"), _read_archive),
    "legacy torch.save": Container(torch_save.is_legacy, torch_save.read_legacy),
    "pickle": Container(lambda head: head.startswith((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")), paddle_save.read),
    "Paddle tensors": Container(paddle_tensors.is_record, lambda path: paddle_tensors.read_variables([path])),
    "JSON": Container(lambda head: head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"), _refuse_json),
}
