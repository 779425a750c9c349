"""From any framework's tensor to a NumPy array."""

from typing import Any

import numpy as np

from converters.common.frameworks import framework_of
from converters.formats.paddle_save import restore_bfloat16
from converters.formats.torch_objects import DTYPES


def to_numpy(tensor: Any) -> np.ndarray:
    match framework_of(tensor):
        case "torch":
            return _from_torch(tensor.detach().cpu())
        case "paddle":
            return restore_bfloat16(tensor.numpy())
    return np.asarray(tensor)


def _from_torch(tensor: Any) -> np.ndarray:
    import torch

    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
    if dtype.isbuiltin == 1:
        return tensor.numpy(force=True)
    # PyTorch will not hand over a dtype that NumPy itself lacks, such as bfloat16, so its bits travel as integers.
    bits = {1: torch.uint8, 2: torch.uint16}[dtype.itemsize]
    return tensor.view(bits).numpy().view(dtype)
