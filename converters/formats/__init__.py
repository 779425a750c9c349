"""From bytes to tensors, with one module for each container. Nothing here imports JAX."""

import os
from pathlib import Path

from converters.errors import ConversionError
from converters.formats import (
    npz,
    paddle_model,
    paddle_save,
    paddle_tensors,
    pt2,
    safetensors_file,
    shards,
    torch_save,
    torchscript,
)
from converters.formats.archives import open_archive
from converters.formats.blame import blaming, blaming_part
from converters.formats.checkpoint import Checkpoint
from converters.formats.identify import checkpoint_in, container_of


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads every tensor in a checkpoint. Nothing in the file is run.

    Args:
      path: a file from `torch.save` or `paddle.save`, a safetensors or `.npz` file, an index of shards, or a folder
        that holds one of these or Paddle's one file per variable; or the program, the weights, the prefix or the
        folder of a Paddle inference model. The format is told by content.

    Returns:
      A dict from each tensor's dotted path in the file to a NumPy array of the stored dtype. Tensors that shared
      memory when `torch.save` wrote them still do.

    Raises:
      ConversionError: if the file is missing, damaged or of another format.
    """
    path = Path(path).expanduser()
    with blaming(path):
        program = paddle_model.find_program(path)
        found = program or (checkpoint_in(path) if path.is_dir() else path)
        if isinstance(found, list):
            return paddle_tensors.read_variables(found)
    with blaming(found):
        if program:
            return paddle_model.read(program)
        checkpoint = shards.read(found, _read_shard) if container_of(found) == "json" else _read_file(found)
        if not checkpoint:
            raise ConversionError("it holds no tensors")
        return checkpoint


def _read_shard(path: Path) -> Checkpoint:
    with blaming_part(path):
        return _read_file(path)


def _read_file(path: Path) -> Checkpoint:
    match container_of(path):
        case "safetensors":
            return safetensors_file.read(path)
        case "zip":
            return _read_archive(path)
        case "torch-legacy":
            return torch_save.read_legacy(path)
        case "pickle":
            return paddle_save.read(path)
        case "paddle-record":
            return paddle_tensors.read_variables([path])
        case "json":
            raise ConversionError("it is JSON, where tensors were expected")


def _read_archive(path: Path) -> Checkpoint:
    with open_archive(path) as archive:
        if all(name.endswith(".npy") for name in archive.namelist()):
            return npz.read(archive)
        contents = torch_save.TorchArchive(archive)
        if "constants.pkl" in contents.members:
            return torchscript.read(contents)
        if "archive_format" in contents.members:
            return pt2.read(contents)
        if any(name.endswith("serialized_exported_program.json") for name in archive.namelist()):
            raise ConversionError(pt2.OUTDATED)
        if "data.pkl" not in contents.members:
            raise ConversionError("it is a zip archive, but not one from torch.save or NumPy; unpack it first")
        return torch_save.read_zip(contents)
