"""Prints training speed beside PyTorch, stock Flax and the machine's limit: `python benchmarks/speed.py`."""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import models
import operators
import typer
from comparison import ON_GPU, compare


def run_script(name: str, *arguments: str | Path) -> None:
    """These need a process of their own: one keeps to one core, and the other needs empty caches."""
    subprocess.run([sys.executable, Path(__file__).with_name(name), *arguments], check=True)


def main(
    only: Annotated[str, typer.Option(help="Runs the rows whose name contains this.")] = "",
    rounds: Annotated[int, typer.Option(min=1)] = 15,
    torch_compile: Annotated[bool, typer.Option(help="On a CPU it needs a C++ compiler.")] = True,
    lite_python: Annotated[Path | None, typer.Option(help="A Python with Paddle-Lite, MMDNN's peer.")] = None,
) -> None:
    workloads = [*operators.workloads(), *models.workloads()]
    compare([work for work in workloads if only in work.name], rounds, torch_compile)
    if only in "MMDNN" and not ON_GPU:
        run_script("mmdnn.py", *(["--lite-python", lite_python] if lite_python else []))
    if only in "Compiling":
        run_script("compiling.py")


if __name__ == "__main__":
    typer.run(main)
