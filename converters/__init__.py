"""Load PyTorch and Paddle models and checkpoints into Flax modules, with neither framework installed."""

import importlib
from typing import TYPE_CHECKING, Any

from converters.common.collecting import collecting_rarely
from converters.common.errors import ConversionError, ConversionWarning
from converters.formats import read_checkpoint

if TYPE_CHECKING:
    from converters.adapters.adding import add_lora
    from converters.adapters.merging import merge_lora
    from converters.export.onnx import export_onnx
    from converters.export.paddle.model import export_paddle
    from converters.export.pretrained import save_pretrained
    from converters.export.weights import export_weights
    from converters.generation import generate
    from converters.int8.calibration import int8_weights, quantize
    from converters.int8.report import rounding_errors
    from converters.int8.scales import Scale, int8_scales
    from converters.loading.models import load_model
    from converters.loading.pretrained import from_pretrained
    from converters.loading.weights import load_weights
    from converters.model.filters import trainable
    from converters.model.module import Model
    from converters.model.vocabulary import resize_token_embeddings
    from converters.ops.registry import register_operator
    from converters.printing.exporting import export_flax, flax_source
    from converters.printing.weights import restore_flax
    from converters.saving import save_model
    from converters.saving.migrations.checkpoints import restore_checkpoint
    from converters.verification import verify

__all__ = [
    "ConversionError",
    "ConversionWarning",
    "Model",
    "Scale",
    "add_lora",
    "export_flax",
    "export_onnx",
    "export_paddle",
    "export_weights",
    "flax_source",
    "from_pretrained",
    "generate",
    "int8_scales",
    "int8_weights",
    "load_model",
    "load_weights",
    "merge_lora",
    "quantize",
    "read_checkpoint",
    "register_operator",
    "resize_token_embeddings",
    "restore_checkpoint",
    "restore_flax",
    "rounding_errors",
    "save_model",
    "save_pretrained",
    "trainable",
    "verify",
]

# Imported on first use: JAX costs seconds and 200 MB, and reading a file does not need it.
_NEED_JAX = {
    "Model": "model.module",
    "Scale": "int8.scales",
    "add_lora": "adapters.adding",
    "export_flax": "printing.exporting",
    "export_onnx": "export.onnx",
    "export_paddle": "export.paddle.model",
    "export_weights": "export.weights",
    "flax_source": "printing.exporting",
    "from_pretrained": "loading.pretrained",
    "generate": "generation",
    "int8_scales": "int8.scales",
    "int8_weights": "int8.calibration",
    "load_model": "loading.models",
    "load_weights": "loading.weights",
    "merge_lora": "adapters.merging",
    "quantize": "int8.calibration",
    "register_operator": "ops.registry",
    "resize_token_embeddings": "model.vocabulary",
    "restore_checkpoint": "saving.migrations.checkpoints",
    "restore_flax": "printing.weights",
    "rounding_errors": "int8.report",
    "save_model": "saving",
    "save_pretrained": "export.pretrained",
    "trainable": "model.filters",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_JAX:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collecting_rarely():
        importlib.import_module("fusedops")  # it explains why importing Flax fails
        return getattr(importlib.import_module(f"{__name__}.{_NEED_JAX[name]}"), name)


def __dir__() -> list[str]:
    return __all__
