"""Tells the model's own code from that of the libraries around it, in a stack or a traceback."""

from collections.abc import Mapping
from types import FrameType
from typing import Any

_LIBRARIES = frozenset({"torch", "converters", "contextlib"})


def is_models_code(frame: FrameType) -> bool:
    return is_models_file(frame.f_globals)


def is_models_file(names: Mapping[str, Any]) -> bool:
    """For a file's global names."""
    return names.get("__name__", "").partition(".")[0] not in _LIBRARIES
