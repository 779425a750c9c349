"""A converted model in a folder of its own: `model.json`, and one safetensors file that it names."""

import contextlib
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

import safetensors.numpy

from converters.errors import ConversionError, printable
from converters.export.files import replacing
from converters.formats import safetensors_file
from converters.formats.blame import blaming_part
from converters.model import Model
from converters.saving.encoding import Decoder, Encoder

FORMAT, VERSION = "fusedops-model", 1
MANIFEST = "model.json"

_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_LEFTOVER = re.compile(rf"{_WEIGHTS.pattern}|\.(model\.json|{_WEIGHTS.pattern})\.\w+\.partial|\.tmp\w{{6}}")
"""What a save that was killed may leave. The last is the safetensors library's own."""


def save_model(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes `model` so that `load_model(folder)` gives it back, without the source file, torch or paddle.

    A save that is killed, or runs out of disk, leaves an earlier one in the same folder whole.

    Args:
      model: from `load_model` or `quantize`, perhaps trained and with layers replaced.
      folder: one that is new, empty, or from an earlier `save_model`.

    Raises:
      ConversionError: if the model holds a module that cannot be stored, or the folder holds something else.
    """
    if not isinstance(model, Model):
        raise ConversionError(
            f"`save_model` stores a model from `load_model`, but this is a {type(model).__name__}. Keep the code that "
            "builds it, and save `nnx.state(model)` with Orbax."
        )
    folder, encoder = Path(folder).expanduser(), Encoder()
    encoder.encode(model)
    weights = f"weights-{secrets.token_hex(8)}.safetensors"  # a new name, as the earlier save still needs its own
    text = json.dumps({"format": FORMAT, "version": VERSION, "weights": weights, "objects": encoder.objects})
    _prepare(folder)
    with replacing(folder / weights) as partial:
        safetensors.numpy.save_file(encoder.tensors, partial)
    try:
        with replacing(folder / MANIFEST) as partial:
            partial.write_text(text, "utf-8")
    except ConversionError:
        (folder / weights).unlink()
        raise
    for path in folder.iterdir():
        if path.name != weights and _LEFTOVER.fullmatch(path.name):
            path.unlink(missing_ok=True)


def _prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        others = [path.name for path in folder.iterdir() if not _LEFTOVER.fullmatch(path.name)]
    except OSError as error:
        raise ConversionError(printable(f"Cannot make the folder {folder}: {error.strerror}.")) from error
    if others and find_saved(folder) is None:
        message = f"{folder} holds {min(others)!r}, and no model from `save_model`. Choose a new or empty folder."
        raise ConversionError(printable(message))


def find_saved(path: Path) -> Path | None:
    """The manifest of the saved model that `path` is the folder or the manifest of."""
    manifest = path / MANIFEST if path.is_dir() else path
    with contextlib.suppress(OSError), manifest.open("rb") as stream:
        if FORMAT.encode() in (head := stream.read(128)) and not head.startswith(b"PK"):  # a zip holds its own name
            return manifest
    return None


def read_saved(manifest: Path) -> Model:
    data: Any = json.loads(manifest.read_bytes())
    if data["version"] > VERSION:
        raise ConversionError(
            f"it has format version {data['version']}, and this fusedops reads up to {VERSION}; upgrade fusedops"
        )
    if not _WEIGHTS.fullmatch(data["weights"]) or not (weights := manifest.with_name(data["weights"])).is_file():
        raise ConversionError(f"its weights, {data['weights']!r}, are not in its folder")
    with blaming_part(weights):
        tensors = safetensors_file.read(weights)
    model = Decoder(data["objects"], tensors).objects[-1]
    if not isinstance(model, Model):
        raise ConversionError("it holds no whole model")
    return model
