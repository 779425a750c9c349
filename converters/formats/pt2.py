"""`torch.export` archives: a graph as JSON, and raw storages."""

import json
import re
from typing import Any

import numpy as np

from converters.common.errors import ConversionError
from converters.formats.archives import open_nested_archive
from converters.formats.checkpoint import Checkpoint
from converters.formats.torch_objects import DTYPES, strided_view
from converters.formats.torch_save import TorchArchive, read_zip

SCHEMA = 8

DTYPE_NAMES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip

OUTDATED = "it is from the torch.export of a PyTorch before 2.8; export the model again with PyTorch 2.8 or later"


class Exported:
    def __init__(self, archive: TorchArchive) -> None:
        self.archive = archive
        models = [found[1] for name in archive.members if (found := re.fullmatch(r"models/([^/]+)\.json", name))]
        if len(models) != 1:
            raise ConversionError(f"it holds {len(models)} exported programs, where one was expected")
        self.program: dict[str, Any] = json.loads(archive.read(f"models/{models[0]}.json"))
        if (version := self.program["schema_version"]["major"]) != SCHEMA:
            raise ConversionError(f"it has version {version} of the export schema, and only {SCHEMA} is known")
        self.weights = self._tensors("weights", models[0])
        self.constants = self._tensors("constants", models[0])

    def _tensors(self, folder: str, model: str) -> dict[str, np.ndarray]:
        if (saved := f"data/{folder}/{model}.pt") in self.archive.members:
            # PyTorch 2.8 stored them as a file from `torch.save` inside the archive.
            return read_zip(TorchArchive(open_nested_archive(self.archive.read(saved))))
        if (config := f"data/{folder}/{model}_{folder}_config.json") not in self.archive.members:
            raise ConversionError(OUTDATED)
        entries = json.loads(self.archive.read(config))["config"]
        return {name: self._tensor(name, f"data/{folder}/{e['path_name']}", e) for name, e in entries.items()}

    def _tensor(self, name: str, member: str, entry: dict[str, Any]) -> np.ndarray:
        meta = entry["tensor_meta"]
        if entry["use_pickle"] or meta["dtype"] not in DTYPE_NAMES:
            raise ConversionError(f"{name!r} is not a dense tensor of plain numbers")
        shape, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        storage = self.archive.storage(member, DTYPES[DTYPE_NAMES[meta["dtype"]]])
        return strided_view(storage, meta["storage_offset"]["as_int"], shape, strides)


def read(archive: TorchArchive) -> Checkpoint:
    return Checkpoint(Exported(archive).weights, "torch-pt2", "torch")
