"""`fusedops convert`."""

from pathlib import Path
from typing import Annotated

import typer

from converters.cli.sources import HUB, Subfolder, open_model
from converters.cli.terminal import console, literal

_SOURCES = "A TorchScript, .pt2 or Paddle inference model, or the folder or hub name of one from Hugging Face."


def convert(
    source: Annotated[Path, typer.Argument(help=_SOURCES)],
    folder: Annotated[Path, typer.Argument(help="New, empty, or from an earlier conversion.")],
    outputs: Annotated[list[str] | None, typer.Option("--output", help="A layer or tensor to return instead.")] = None,
    static_batchnorm: Annotated[bool, typer.Option(help="Keep batch norm statistics fixed in training.")] = False,
    auto_class: Annotated[str | None, typer.Option(help="Such as AutoModelForCausalLM.", rich_help_panel=HUB)] = None,
    num_labels: Annotated[int | None, typer.Option(help="The size of a new head.", rich_help_panel=HUB)] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.", rich_help_panel=HUB)] = None,
    subfolder: Subfolder = None,
    methods: Annotated[list[str] | None, typer.Option("--method", help="Such as encode.", rich_help_panel=HUB)] = None,
) -> None:
    """Convert a model, and save it as a folder that `converters.load_model` opens."""
    from converters import save_model
    from converters.model.display.tree import summary

    wanted = outputs[0] if outputs and len(outputs) == 1 else outputs
    hub_options = {"auto_class": auto_class, "num_labels": num_labels, "revision": revision, "subfolder": subfolder}
    model = open_model(source, hub_options, outputs=wanted, methods=methods, static_batchnorm=static_batchnorm)
    save_model(model, folder)
    for line in summary(model):
        console.print(literal(line))
    console.print("Saved to", literal(folder, "bold"), soft_wrap=True)
