"""Tells which of PyTorch's programs a zip file holds."""

import zipfile
from pathlib import Path

from converters.formats.archives import open_archive
from converters.formats.pt2 import Exported
from converters.formats.torch_save import TorchArchive
from converters.formats.torchscript import Script
from converters.frontends.torch import exported, script_code
from converters.graph.units import Unit


def read(path: Path) -> Unit | None:
    with open_archive(path) as archive:
        return translate(archive)


def translate(archive: zipfile.ZipFile) -> Unit | None:
    """None if it holds no program."""
    contents = TorchArchive(archive)
    if "constants.pkl" in contents.members:
        return script_code.translate(Script(contents))
    if "archive_format" in contents.members:
        return exported.translate(Exported(contents))
    return None
