"""`fusedops inspect`."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.filesize import decimal
from rich.text import Text
from rich.tree import Tree

from converters.cli.terminal import console, literal
from converters.common.errors import ConversionError
from converters.formats import read_checkpoint

_PROGRAMS = ("torchscript", "torch-pt2", "paddle-pir", "paddle-programdesc", "paddle-lite")
"""The formats that hold code."""


def inspect(
    file: Annotated[Path, typer.Argument(help="A checkpoint or a model, or the folder that holds one.")],
) -> None:
    """Show a file's format and tensors, and for a whole model its attention and how it differs from its source."""
    checkpoint = read_checkpoint(file)
    tensors = checkpoint.values()
    count = f"{len(tensors):,} tensor{'s' * (len(tensors) != 1)}"
    size = f"{sum(t.size for t in tensors):,} values, {decimal(sum(t.nbytes for t in tensors))}"
    console.print(literal(file, "bold"), soft_wrap=True)
    console.print(_tree(f"{checkpoint.format}: {count}, {size}", checkpoint))
    if checkpoint.format in _PROGRAMS or _is_saved_model(file.expanduser()):
        for line in _conversion_report(file):
            console.print(literal(line), soft_wrap=True)


def _is_saved_model(path: Path) -> bool:
    """Asking `converters.saving` would import JAX, which a plain checkpoint does not need."""
    return (path / "model.json").is_file()


def _conversion_report(file: Path) -> list[str]:
    from converters import load_model
    from converters.model.display.tree import attention_calls, differences

    try:
        with warnings.catch_warnings(action="ignore"):
            model = load_model(file)
    except ConversionError as error:
        return ["It cannot be converted as a whole model:", *str(error).splitlines()]
    return [*attention_calls(model), *differences(model)]


def _tree(title: str, tensors: Mapping[str, np.ndarray]) -> Tree:
    root = Tree(title, guide_style="dim")
    branches: dict[tuple[Tree, str], Tree] = {}
    for name, tensor in tensors.items():
        *owners, leaf = name.split(".")
        branch = root
        for owner in owners:
            if (branch, owner) not in branches:
                branches[branch, owner] = branch.add(literal(owner, "bold"))
            branch = branches[branch, owner]
        branch.add(Text.assemble(literal(leaf), (f"  {list(tensor.shape)}", "cyan"), (f"  {tensor.dtype}", "dim")))
    return root
