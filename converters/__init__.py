"""Load PyTorch and Paddle checkpoints into Flax modules, with neither framework installed."""

import importlib
from typing import TYPE_CHECKING, Any

from converters.errors import ConversionError
from converters.formats import read_checkpoint

if TYPE_CHECKING:
    from converters.weights import load_weights

__all__ = ["ConversionError", "load_weights", "read_checkpoint"]

# Imported on first use: JAX costs seconds and 200 MB, and reading a file does not need it.
_NEED_JAX = {"load_weights": "converters.weights"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_JAX:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_NEED_JAX[name]), name)


def __dir__() -> list[str]:
    return __all__
