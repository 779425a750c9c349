"""Tells cheaply whether a folder of transformers still holds the weights that it held before."""

import contextlib
import hashlib
import re
from pathlib import Path

import numpy as np
import safetensors

from converters.common.errors import ConversionError
from converters.formats import safetensors_file
from converters.formats.mapping import give_back, mapping_files

_WEIGHTS = re.compile(r"(pytorch_)?model(-\d{5}-of-\d{5})?\.(safetensors|bin)")
_SAMPLES = 61
"""From each tensor. Training changes nearly all of its values, and reading them all would take long."""


def fingerprint(folder: Path) -> str:
    """It is empty for a folder without a model. A copy of the folder has the same one."""
    files = sorted(path for path in folder.glob("*") if _WEIGHTS.fullmatch(path.name))
    samples = [(path.name, _samples(path)) for path in files]
    return hashlib.sha256(repr(samples).encode()).hexdigest() if files else ""


def _samples(path: Path) -> list[tuple[str, bytes]]:
    """Empty for a pickle, which we never write, and for a damaged file, which transformers never reads."""
    samples = []
    with contextlib.suppress(ConversionError, OSError, safetensors.SafetensorError), mapping_files():
        for name, tensor in sorted(safetensors_file.read(path).items()):
            places = np.linspace(0, tensor.size - 1, min(_SAMPLES, tensor.size), dtype=np.int64)
            samples.append((name, tensor.reshape(-1)[places].tobytes()))
            give_back(tensor)  # each sample may have brought in a huge page
    return samples
