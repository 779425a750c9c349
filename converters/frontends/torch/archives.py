"""Tells which of PyTorch's programs a zip file holds."""

import zipfile
from pathlib import Path

from converters.formats.archives import open_archive
from converters.formats.pt2 import Exported
from converters.formats.torch_save import TorchArchive
from converters.formats.torchscript import Script
from converters.frontends.torch import exported, script_code, source
from converters.graph.units import Unit


def read(path: Path) -> Unit | None:
    with open_archive(path) as archive:
        return translate(archive)


def translate(archive: zipfile.ZipFile) -> Unit | None:
    """None if it holds no program."""
    contents = TorchArchive(archive)
    if "constants.pkl" in contents.members:
        root = script_code.translate(Script(contents))
    elif "archive_format" in contents.members:
        root = exported.translate(Exported(contents))
    else:
        return None
    root.source = source.describe(root)
    return root
