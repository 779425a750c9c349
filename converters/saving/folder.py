"""The files of a saved model: `model.json`, and the one safetensors file that it names.

The weights get a new name at each save, and are written first. Replacing `model.json` is then the one step that
switches from the old model to the new, so a reader needs no lock.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from converters.common.errors import ConversionError, printable
from converters.export.files import LazyTensors, stream_safetensors
from converters.export.replacing import make_folder, replacing
from converters.formats import safetensors_file
from converters.formats.blame import blaming_part

FORMAT = "fusedops-model"
MANIFEST = "model.json"

_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_FROM_FILE_MANAGERS = ("Thumbs.db", "desktop.ini")


def find_saved(path: Path) -> Path | None:
    """The manifest of the saved model that `path` is the folder or the manifest of."""
    manifest = path / MANIFEST if path.is_dir() else path
    with contextlib.suppress(OSError), manifest.open("rb") as stream:
        if FORMAT.encode() in (head := stream.read(128)) and not head.startswith(b"PK"):  # a zip holds its own name
            return manifest
    return None


def write(folder: Path, contents: Mapping[str, Any], tensors: LazyTensors) -> None:
    make_folder(folder)
    weights = f"weights-{secrets.token_hex(8)}.safetensors"
    with replacing(folder / MANIFEST, stale=_WEIGHTS.pattern, check=lambda: _check_is_free(folder)) as manifest:
        stream_safetensors(tensors, manifest.with_name(weights), {})
        manifest.write_text(json.dumps({"format": FORMAT, **contents, "weights": weights}), "utf-8")


def _check_is_free(folder: Path) -> None:
    names = (path.name for path in folder.iterdir())
    others = [name for name in names if not (name[0] == "." or name in _FROM_FILE_MANAGERS or _WEIGHTS.fullmatch(name))]
    if others and find_saved(folder) is None:
        message = f"{folder} holds {min(others)!r}, and no model from `save_model`. Choose a new or empty folder."
        raise ConversionError(printable(message))


def read(manifest: Path, newest_version: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The contents and the tensors of one save, even while another process saves into the same folder."""
    while True:
        text = manifest.read_bytes()
        contents = json.loads(text)
        if contents["version"] > newest_version:
            raise ConversionError(
                f"it has format version {contents['version']}, and this fusedops reads up to {newest_version}; "
                "upgrade fusedops"
            )
        try:
            return contents, _read_weights(manifest, contents["weights"])
        except ConversionError:
            if manifest.read_bytes() == text:  # otherwise a newer save has removed those weights
                raise


def _read_weights(manifest: Path, name: str) -> dict[str, np.ndarray]:
    if not _WEIGHTS.fullmatch(name) or not (weights := manifest.with_name(name)).is_file():
        raise ConversionError(f"its weights, {name!r}, are not in its folder")
    with blaming_part(weights):
        return safetensors_file.read(weights)
