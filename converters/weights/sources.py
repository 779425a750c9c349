"""From whatever the user passes as a source to NumPy arrays by name."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from converters.errors import ConversionError
from converters.formats import pickles, read_checkpoint
from converters.formats.checkpoint import Checkpoint, Framework
from converters.formats.paddle_save import restore_bfloat16
from converters.formats.torch_objects import DTYPES

Source = str | os.PathLike[str] | Mapping[str, Any]

_FRAMEWORKS: tuple[Framework, ...] = ("torch", "paddle")


def framework_of(value: Any) -> Framework | None:
    """The framework that a live tensor or module belongs to, told without importing either."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    return next((framework for framework in _FRAMEWORKS if framework in packages), None)


def to_numpy(tensor: Any) -> np.ndarray:
    match framework_of(tensor):
        case "torch":
            import torch

            tensor = tensor.detach().cpu()
            dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
            if dtype.isbuiltin == 1:
                return tensor.numpy(force=True)
            return tensor.view({1: torch.uint8, 2: torch.uint16}[dtype.itemsize]).numpy().view(dtype)
        case "paddle":
            return restore_bfloat16(tensor.numpy())
    return np.asarray(tensor)


def as_checkpoint(source: Source) -> Checkpoint:
    if isinstance(source, Checkpoint) and all(isinstance(tensor, np.ndarray) for tensor in source.values()):
        return source
    if isinstance(source, str | os.PathLike):
        return read_checkpoint(source)
    if not isinstance(source, Mapping):
        hint = " Pass its `state_dict()`." if hasattr(source, "state_dict") else ""
        raise ConversionError(f"`source` must be a path or a state dict, but is a {type(source).__name__}.{hint}")
    frameworks = set()

    def as_tensor(node: Any) -> np.ndarray | None:
        if not hasattr(node, "__array__"):
            return None
        frameworks.add(framework_of(node))
        return to_numpy(node)

    tensors = pickles.find_tensors(source, as_tensor)
    frameworks.discard(None)
    stated = source.framework if isinstance(source, Checkpoint) else None
    return Checkpoint(tensors, "state dict", stated or (frameworks.pop() if len(frameworks) == 1 else None))
