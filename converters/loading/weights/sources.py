"""From whatever the user passes as a source to NumPy arrays by name."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from converters.common.errors import ConversionError
from converters.common.frameworks import framework_of
from converters.formats import pickles, read_checkpoint
from converters.formats.arrays import to_numpy
from converters.formats.checkpoint import Checkpoint

Source = str | os.PathLike[str] | Mapping[str, Any]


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
