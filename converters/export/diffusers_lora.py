"""A model's adapters as the one file that diffusers loads into a model or a pipeline."""

import json

import numpy as np
import safetensors.numpy

from converters.common.caveats import listed
from converters.common.errors import ConversionError, printable
from converters.graph.provenance import Pretrained

LORA_WEIGHTS = "pytorch_lora_weights.safetensors"

_SETTINGS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "target_modules", "use_dora")


def diffusers_lora(config: dict, tensors: dict[str, np.ndarray], pretrained: Pretrained) -> bytes:
    """From PEFT's config and tensors. Each name starts with that of the pipeline's part."""
    tensors = {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
    if others := [f"`{name}`" for name in tensors if ".lora_" not in name]:
        raise ConversionError(
            printable(f"diffusers loads only the adapters themselves, but {listed(others)} differ from the checkpoint ")
            + "too. Save the merged model instead, without `adapter=True`."
        )
    part = "unet" if "unet" in json.loads(pretrained.config)["_class_name"].lower() else "transformer"
    settings = {f"{part}.{name}": config[name] for name in _SETTINGS if name in config}
    metadata = {"format": "pt", "lora_adapter_metadata": json.dumps(settings)}
    return safetensors.numpy.save({f"{part}.{name}": tensor for name, tensor in tensors.items()}, metadata)
