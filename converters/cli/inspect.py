"""`fusedops inspect`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.filesize import decimal
from rich.text import Text
from rich.tree import Tree

from converters.cli.terminal import console, literal
from converters.formats import read_checkpoint


def inspect(file: Annotated[Path, typer.Argument(help="A checkpoint, or the folder that holds one.")]) -> None:
    """Show a checkpoint's format, and its tensors with their shapes and dtypes."""
    checkpoint = read_checkpoint(file)
    tensors = checkpoint.values()
    count = f"{len(tensors):,} tensor{'s' * (len(tensors) != 1)}"
    size = f"{sum(t.size for t in tensors):,} values, {decimal(sum(t.nbytes for t in tensors))}"
    console.print(literal(file, "bold"), soft_wrap=True)
    console.print(_tree(f"{checkpoint.format}: {count}, {size}", checkpoint))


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
