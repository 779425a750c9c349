"""The files that make a saved encoder a model of sentence-transformers again."""

import json
import re
from pathlib import Path

import safetensors.numpy
from flax import nnx
from flax.typing import Dtype

from converters.adapters.merging import with_merged_adapters
from converters.common.errors import ConversionError, printable
from converters.export.configs import for_todays_code
from converters.export.weights import export_weights
from converters.formats.sentence_modules import (
    HEAD,
    OLDER_TOKENIZER_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    member_in,
)
from converters.graph.provenance import Pretrained
from converters.model.module import Model

_FILE = re.compile(r"(\d+_\w+/)?\w[\w.]*\.(json|txt|model)")
"""The names may have come from a saved model, and must not lead out of the folder."""


def split_off_head(model: Model, pretrained: Pretrained, dtype: Dtype | None) -> tuple[Model, Pretrained, dict]:
    """Returns the encoder alone, its record, and the contents of the other files by their names."""
    if not pretrained.sentence_files:
        return model, pretrained, {}
    roles = json.loads(pretrained.roles)
    of_head = {path: roles.pop(path) for path in list(roles) if path.startswith(f"{HEAD}.")}
    merged = with_merged_adapters(model, lazily=True)
    for_todays_code(merged, pretrained._replace(roles=json.dumps(of_head)))
    weights = export_weights(merged[HEAD], "torch", dtype=dtype)

    files = dict(pretrained.sentence_files)
    for name, contents in pretrained.sentence_files:
        if not _FILE.fullmatch(name):
            raise ConversionError(printable(f"The model has a file {name!r}, which sentence-transformers never has."))
        folder = name.rpartition("/")[0]
        prefix = f"{member_in(folder)}."
        if own := {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}:
            files[f"{folder}/model.safetensors"] = safetensors.numpy.save(own, {"format": "pt"})
            files[name] = json.dumps(json.loads(contents) | _sizes(own), indent=2).encode()

    encoder = nnx.clone(model)
    delattr(encoder, HEAD)
    return encoder, pretrained._replace(roles=json.dumps(roles)), files


def _sizes(weights: dict) -> dict[str, int]:
    """The settings of a module that follow from its weights, since the user may have put in a layer of another size."""
    if "norm.weight" in weights:
        return {"dimension": len(weights["norm.weight"])}
    outputs, inputs = weights["linear.weight"].shape
    return {"in_features": inputs, "out_features": outputs, "bias": "linear.bias" in weights}


def for_folder(files: dict[str, bytes], folder: Path) -> dict[str, bytes]:
    """Without the source's tokenizer, if the folder has one. That may be the user's own."""
    kept = (*TOKENIZER_FILES, *OLDER_TOKENIZER_FILES) if (folder / TOKENIZER_CONFIG).exists() else ()
    return {name: contents for name, contents in files.items() if name not in kept}
