"""`save_model`, and the way back for `load_model`."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from converters.adapters.from_qwix import has_qwix
from converters.common.errors import ConversionError, printable
from converters.common.lazy import LazyArray
from converters.common.processes import gather, write_tensors_once
from converters.export.files import LazyTensors
from converters.formats.mapping import in_chunks
from converters.model.module import Model
from converters.saving import folder as files
from converters.saving.decoder import Decoder, check_keys
from converters.saving.encoder import Encoder

VERSION = 3


def save_model(model: Model, folder: str | os.PathLike[str]) -> None:
    """Saves a converted model to a folder, which `load_model` can open without the source, PyTorch or Paddle.

    Saving is atomic: if it is interrupted or the disk fills up, an earlier model in the folder stays intact. If several
    processes save to the same folder, the last one to finish wins. If the weights are sharded over several processes,
    every one of them must call this.

    Args:
      model: a converted model. You may have trained it, quantised it or replaced some of its layers.
      folder: a folder that is new, empty, or was written by `save_model` before.

    Raises:
      ConversionError: if the model contains a module that cannot be stored, or the folder contains something else.

    Examples:
      >>> import torch
      >>> model = converters.load_model(torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 8))))
      >>> converters.save_model(model, "saved")
      >>> converters.load_model("saved")[0].kernel.shape
      (4, 8)
    """
    if not isinstance(model, Model):
        raise ConversionError(
            f"`save_model` stores a model from `load_model`, but this is a {type(model).__name__}. Keep the code that "
            "builds it, and save `nnx.state(model)` with Orbax."
        )
    if has_qwix(model):
        raise ConversionError(
            "`save_model` cannot store the rules of Qwix. Save `nnx.state(model)` with Orbax, write the adapters with "
            "`save_pretrained`, or first call `merge_lora`, which leaves a plain model with float weights."
        )
    encoder = Encoder()
    encoder.encode(model)
    objects = json.loads(json.dumps(encoder.objects))
    try:  # a trial, without the weights, so that a good save is never replaced by one that does not load
        Decoder(VERSION, {name: _for_trial(tensor) for name, tensor in encoder.tensors.items()}).decode_objects(objects)
    except Exception as error:
        raise ConversionError(printable(f"This model would not load again ({error}). Nothing was written.")) from error

    def write(tensors: LazyTensors) -> None:
        checksums = {"objects": _checksum_of_objects(objects), "weights": _checksum_of_tensors(tensors)}
        files.write(Path(folder).expanduser(), {"version": VERSION, "sha256": checksums, "objects": objects}, tensors)

    write_tensors_once(model, encoder.tensors, write)


def _for_trial(tensor: LazyArray) -> np.ndarray:
    """Only the values of integers can keep a model from loading."""
    return gather(tensor) if tensor.dtype.kind in "iu" else np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)


def read_saved(manifest: Path) -> Model:
    """As after `assemble`, the model's Variables hold NumPy arrays that are yet to be placed."""
    contents, tensors = files.read(manifest, VERSION)
    version = contents["version"]
    has_checksums = version > 1
    check_keys(contents, ["format", "weights", "version", "objects", *["sha256"] * has_checksums], "it")
    if has_checksums and _checksum_of_tensors(tensors) != contents["sha256"]["weights"]:
        raise ConversionError(f"its weights, {contents['weights']!r}, are damaged: their checksum does not match")
    model = Decoder(version, tensors).decode_objects(contents["objects"])
    # This comes last, because decoding can often say more exactly what is wrong.
    if has_checksums and _checksum_of_objects(contents["objects"]) != contents["sha256"]["objects"]:
        raise ConversionError("it is damaged or has been edited: its checksum does not match")
    if not isinstance(model, Model):
        raise ConversionError("it holds no whole model")
    return model


def _checksum_of_objects(objects: Any) -> str:
    """Of the values and not of the text, so that other line ends or indentation do no harm."""
    return hashlib.sha256(json.dumps(objects, sort_keys=True).encode()).hexdigest()


def _checksum_of_tensors(tensors: LazyTensors) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, tensor.dtype.name, tensor.shape]).encode())
        data = gather(tensor).ravel().view(np.uint8)
        for chunk in in_chunks(data):
            digest.update(data[chunk].data)
    return digest.hexdigest()
