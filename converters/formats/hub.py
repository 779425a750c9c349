"""Models on the Hugging Face hub, whose code is in a library and not in their files."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from converters.common.errors import ConversionError, NeedsLibrary, printable
from converters.common.frameworks import Library

CONFIG, PIPELINE_INDEX = "config.json", "model_index.json"
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.(pt[2hl]?|ts|jit|torchscript|bin|ckpt|safetensors|npz|json|pd\w+|nb|tar|t?gz|zip|onnx)")
_TELLING_KEYS: dict[str, Library] = {"model_type": "transformers", "_class_name": "diffusers", "architecture": "timm"}
"""Of a config. That of a timm model which transformers has saved has the first and the last."""


def for_hub(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that say how to get a repository's files."""
    return {name: options[name] for name in HUB_OPTIONS if name in options}


class Repository:
    """A folder, or a repository on the hub."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        self.options = for_hub(options)

    def find(self, *names: str) -> Path | None:
        """The first of these files that it has. If the repository itself is missing, its library will say so."""
        for name in names:
            with contextlib.suppress(ImportError, OSError, ValueError):
                if (path := self._path_of(name)).is_file():
                    return path
        return None

    def _path_of(self, name: str) -> Path:
        if os.path.isdir(self.name):
            return Path(self.name, self.options.get("subfolder") or "", name)
        from huggingface_hub import hf_hub_download

        options = {key: value for key, value in self.options.items() if key != "proxies"}  # it reads the environment's
        return Path(hf_hub_download(self.name, name, **options))

    def read_json(self, name: str) -> Any:
        """Returns None if there is no such file. It may start with a byte order mark, as editors on Windows write."""
        if (path := self.find(name)) is None:
            return None
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise ConversionError(printable(f"{path} is not valid JSON: {error}. Correct it, or delete it.")) from error

    @contextlib.contextmanager
    def read_by(self, library: Library) -> Iterator[None]:
        """Reports whatever the library raises meanwhile as its failure to load the model."""
        try:
            yield
        except ConversionError:
            raise
        except Exception as error:
            lines = map(printable, str(error).strip().splitlines())
            raise ConversionError(printable(f"{library} cannot load {self.name!r}: ") + "\n".join(lines)) from error

    def library(self) -> Library | None:
        """The one that its config is for."""
        with contextlib.suppress(ConversionError, OSError, TypeError, RecursionError):
            if (config := self.read_json(CONFIG)) is None:
                return "diffusers" if self.find(PIPELINE_INDEX) else None
            return next((library for key, library in _TELLING_KEYS.items() if key in config), None)
        return None


def refuse_pretrained(path: Path) -> None:
    """Call it once `path` is known to hold no program."""
    way_out = f"use `converters.from_pretrained({path.as_posix()!r})`"
    if os.path.isdir(path) and (library := Repository(str(path), {}).library()):
        raise NeedsLibrary(printable(f"{path} holds only weights, and a config of {library}: {way_out}."))
    if _may_be_a_name(path):
        cause = f"Cannot read {path}: No such file or directory."
        raise NeedsLibrary(printable(f"{cause} For a model on the Hugging Face hub, {way_out}."))


def _may_be_a_name(path: Path) -> bool:
    if not _NAME.fullmatch(path.as_posix()) or _FILE_SUFFIX.fullmatch(path.suffix):
        return False
    with contextlib.suppress(OSError):
        return not Path(path.parts[0]).exists()
    return False
