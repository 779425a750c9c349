"""Load PyTorch and Paddle models and checkpoints into Flax modules, with neither framework installed."""

import importlib
from typing import TYPE_CHECKING, Any

from converters.errors import ConversionError
from converters.formats import read_checkpoint

if TYPE_CHECKING:
    from converters.export.onnx import export_onnx
    from converters.export.weights import export_weights
    from converters.loading import load_model
    from converters.model import Model
    from converters.ops.registry import register_operator
    from converters.weights import load_weights

__all__ = [
    "ConversionError",
    "Model",
    "export_onnx",
    "export_weights",
    "load_model",
    "load_weights",
    "read_checkpoint",
    "register_operator",
]

# Imported on first use: JAX costs seconds and 200 MB, and reading a file does not need it.
_NEED_JAX = {
    "Model": "converters.model",
    "export_onnx": "converters.export.onnx",
    "export_weights": "converters.export.weights",
    "load_model": "converters.loading",
    "load_weights": "converters.weights",
    "register_operator": "converters.ops.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_JAX:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_NEED_JAX[name]), name)


def __dir__() -> list[str]:
    return __all__
