"""From bytes to tensors, with one module for each container. Nothing here imports JAX."""

import os
from pathlib import Path

from converters.common.errors import ConversionError
from converters.formats import paddle_model, paddle_tensors, shards
from converters.formats.blame import blaming, blaming_part
from converters.formats.checkpoint import Checkpoint
from converters.formats.containers import CONTAINERS
from converters.formats.identify import checkpoint_in, container_of
from converters.formats.unpacking import located


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads all tensors in a checkpoint, without running any code from the file.

    Args:
      path: a file from `torch.save` or `paddle.save`, a safetensors or `.npz` file, or an index of shards. It can also
        be a folder that holds one of these, a folder with one Paddle file for each variable, or any path to a Paddle
        inference model that `load_model` accepts. A folder may be packed as a `.tar` or a `.tar.gz`. The format is
        recognised by the content, not by the extension.

    Returns:
      A dict of NumPy arrays in their stored dtypes. The keys of nested dicts are joined by dots. Tensors that shared
      memory when `torch.save` wrote them still do.

    Raises:
      ConversionError: if the file is missing, damaged or in an unknown format.

    Examples:
      >>> import torch
      >>> torch.save({"model": torch.nn.Linear(4, 2).state_dict()}, "checkpoint.pt")
      >>> {name: array.shape for name, array in converters.read_checkpoint("checkpoint.pt").items()}
      {'model.weight': (2, 4), 'model.bias': (2,)}
    """
    with located(Path(path).expanduser()) as found:
        return _read(found)


def _read(path: Path) -> Checkpoint:
    with blaming(path):
        model = paddle_model.find_model(path)
    if model:
        with blaming(model.program):
            return paddle_model.read(model)
    with blaming(path):
        found = checkpoint_in(path) if path.is_dir() else path
        if isinstance(found, list):
            return paddle_tensors.read_variables(found)
    with blaming(found):
        container = container_of(found)
        checkpoint = shards.read(found, _read_shard) if container == "JSON" else CONTAINERS[container].read(found)
        if not checkpoint:
            raise ConversionError("it holds no tensors")
        return checkpoint


def _read_shard(path: Path) -> Checkpoint:
    with blaming_part(path):
        return CONTAINERS[container_of(path)].read(path)
