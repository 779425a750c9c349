"""Tells the model's own code from that of the libraries around it, in a stack or a traceback."""

from types import FrameType

_LIBRARIES = frozenset({"torch", "converters", "contextlib"})


def is_models_code(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
