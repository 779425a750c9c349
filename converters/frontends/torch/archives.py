"""Reads whichever of PyTorch's programs a zip file holds, and translates it."""

import functools
import zipfile
from typing import NamedTuple

from converters.common.errors import ConversionError
from converters.formats.checkpoint import check_expansion
from converters.formats.pt2 import Exported
from converters.formats.torch_save import TorchArchive
from converters.formats.torchscript import Script
from converters.frontends.torch import exported, script_code, source, upgraders
from converters.frontends.torch.quantized import lower_quantized
from converters.graph.nodes import Graph, leaves
from converters.graph.units import Tensor, Unit

MAX_OPERATORS = 1_000_000
"""In one method, with all that it calls."""


class Program(NamedTuple):
    """All that was read from an archive."""

    contents: Script | Exported
    stored_bytes: int


def read(archive: zipfile.ZipFile) -> Program | None:
    """None if it holds only weights."""
    members = TorchArchive(archive)
    if members.program is None:
        return None
    contents = Script(members) if members.program == "torchscript" else Exported(members)
    return Program(contents, sum(member.file_size for member in archive.infolist()))


def translate(program: Program) -> Unit:
    if isinstance(program.contents, Script):
        root = script_code.translate(program.contents)
        upgraders.upgrade(root, program.contents.version)
    else:
        root = exported.ExportedModel(program.contents).finish()
    return complete(root, program.stored_bytes)


def complete(root: Unit, stored_bytes: int) -> Unit:
    _check_size(root, stored_bytes)
    lower_quantized(root)
    root.source = source.describe(root)
    return root


def _check_size(root: Unit, stored: int) -> None:
    """Many tensors may view one storage, and modules that each call the next twice make few nodes run very often."""

    @functools.cache
    def count(unit: Unit, method: str) -> int:
        nodes = list(unit.methods.get(method, Graph((), (), None)).walk())
        return len(nodes) + sum(count(n.args[0].module, n.args[0].method) for n in nodes if n.op == "call")

    if any(count(root, method) > MAX_OPERATORS for method in root.methods):
        raise ConversionError(f"its calls come to over {MAX_OPERATORS:,} operators")
    graphs = tuple(graph for unit in root.units() for graph in unit.methods.values())
    tensors = root.tensors | {leaf for leaf in leaves(graphs) if isinstance(leaf, Tensor)}
    check_expansion("its tensors", sum(tensor.array.nbytes for tensor in tensors), stored)
