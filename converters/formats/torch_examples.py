"""The example inputs that a trace or an export stores beside its program."""

import contextlib
from typing import Any

import numpy as np

from converters.common.trees import nested_map
from converters.formats.archives import open_nested_archive
from converters.formats.torch_objects import GLOBALS, Storage, Tensor
from converters.formats.torch_save import TorchArchive


def _empty(storage: Storage, offset: int, shape: tuple[int, ...], *rest: Any) -> Tensor:
    return Tensor(np.zeros([0] * max(len(shape), 1), storage.data.dtype))


_WITHOUT_VALUES = {**GLOBALS, "torch._utils._rebuild_tensor_v2": _empty}
"""A trace stores only the types of its inputs. An empty array stands for each."""


def stored_example(archive: TorchArchive) -> tuple[tuple, dict[str, Any]]:
    """The arguments by position and by name, with NumPy arrays for tensors. Both are empty if it has none."""
    args, kwargs = (), {}
    with contextlib.suppress(Exception):  # the program runs without them, so one that cannot be read is no loss
        if "traced_inputs.pkl" in archive.members:
            args = tuple(archive.unpickle("traced_inputs", _WITHOUT_VALUES)["forward"])
        for name in archive.members:
            if name.startswith("data/sample_inputs/"):
                by_position, by_name = TorchArchive(open_nested_archive(archive.read(name))).unpickle("data")
                args, kwargs = tuple(by_position), dict(by_name)
    return nested_map(lambda leaf: leaf.data if isinstance(leaf, Tensor) else leaf, (args, kwargs))
