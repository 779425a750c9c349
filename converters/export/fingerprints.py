"""Tells cheaply whether a folder of transformers still holds the weights that it held before."""

import hashlib
import re
from pathlib import Path

import numpy as np

from converters.formats import safetensors_file
from converters.formats.blame import blaming
from converters.formats.mapping import mapping_files

_WEIGHTS = re.compile(r"(pytorch_)?model(-\d{5}-of-\d{5})?\.(safetensors|bin)")
_SAMPLES = 61
"""From each tensor. Training changes nearly all of its values, and reading them all would take long."""


def fingerprint(folder: Path) -> str:
    """It is empty for a folder without a model. A copy of the folder has the same one."""
    files = sorted(path for path in folder.glob("*") if _WEIGHTS.fullmatch(path.name))
    samples: dict[str, bytes] = {}
    for path in files:
        if path.suffix == ".bin":  # we never write these, so their size will do
            samples[path.name] = str(path.stat().st_size).encode()
            continue
        with blaming(path), mapping_files():
            for name, tensor in safetensors_file.read(path).items():
                places = np.linspace(0, tensor.size - 1, min(_SAMPLES, tensor.size), dtype=np.int64)
                samples[name] = tensor.reshape(-1)[places].tobytes()
    return hashlib.sha256(repr(sorted(samples.items())).encode()).hexdigest() if files else ""
