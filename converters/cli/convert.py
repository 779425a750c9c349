"""`fusedops convert`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from converters.cli.terminal import console, literal
from converters.common.errors import InputError, NeedsTransformers

_SOURCES = "A TorchScript, .pt2 or Paddle inference model, or a model of transformers by its folder or its hub name."
_HUB = "For a model of transformers"


def convert(
    source: Annotated[Path, typer.Argument(help=_SOURCES)],
    folder: Annotated[Path, typer.Argument(help="New, empty, or from an earlier conversion.")],
    outputs: Annotated[list[str] | None, typer.Option("--output", help="A layer or tensor to return instead.")] = None,
    static_batchnorm: Annotated[bool, typer.Option(help="Keep batch norm statistics fixed in training.")] = False,
    auto_class: Annotated[str | None, typer.Option(help="Such as AutoModelForCausalLM.", rich_help_panel=_HUB)] = None,
    num_labels: Annotated[int | None, typer.Option(help="The size of a new head.", rich_help_panel=_HUB)] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.", rich_help_panel=_HUB)] = None,
) -> None:
    """Convert a model, and save it as a folder that `converters.load_model` opens."""
    from converters import from_pretrained, load_model, save_model
    from converters.model.display.tree import summary

    wanted = outputs[0] if outputs and len(outputs) == 1 else outputs
    given: dict[str, Any] = {"auto_class": auto_class, "num_labels": num_labels, "revision": revision}
    hub_options = {name: value for name, value in given.items() if value is not None}
    try:
        model = load_model(source, outputs=wanted, static_batchnorm=static_batchnorm)
    except NeedsTransformers:
        model = from_pretrained(source.as_posix(), outputs=wanted, static_batchnorm=static_batchnorm, **hub_options)
    else:
        if hub_options:
            raise InputError("--auto-class, --num-labels and --revision apply only to a model of transformers.")
    save_model(model, folder)
    for line in summary(model):
        console.print(literal(line))
    console.print("Saved to", literal(folder, "bold"), soft_wrap=True)
