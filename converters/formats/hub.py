"""Tells a model of Hugging Face's transformers, whose code is in that library and not in its files."""

import contextlib
import json
import re
from pathlib import Path

from converters.common.errors import NeedsTransformers, printable

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.(pt[2hl]?|ts|jit|torchscript|bin|ckpt|safetensors|npz|json|pd\w+|nb|tar|t?gz|zip|onnx)")


def refuse_pretrained(path: Path) -> None:
    """Call it once `path` is known to hold no program."""
    way_out = f"use `converters.from_pretrained({path.as_posix()!r})`"
    if _has_config(path):
        raise NeedsTransformers(printable(f"{path} holds only weights, and a config of transformers: {way_out}."))
    if _may_be_a_name(path):
        cause = f"Cannot read {path}: No such file or directory."
        raise NeedsTransformers(printable(f"{cause} For a model on the Hugging Face hub, {way_out}."))


def _has_config(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        return "model_type" in json.loads((folder / "config.json").read_bytes())
    return False


def _may_be_a_name(path: Path) -> bool:
    if not _NAME.fullmatch(path.as_posix()) or _FILE_SUFFIX.fullmatch(path.suffix):
        return False
    with contextlib.suppress(OSError):
        return not Path(path.parts[0]).exists()
    return False
