"""Opens the model that a command is given, whether it is a file or needs its library."""

from pathlib import Path
from typing import Annotated, Any

import typer

from converters.common.errors import InputError, NeedsLibrary

HUB = "For a model of transformers, timm or diffusers"
"""The title of their options in the help."""

Subfolder = Annotated[str | None, typer.Option(help="A part of a pipeline, such as unet.", rich_help_panel=HUB)]


def open_model(source: Path, hub_options: dict[str, Any], **options: Any) -> Any:
    """`hub_options` are for `from_pretrained` alone. One that is None was not given."""
    from converters import from_pretrained, load_model

    given = {name: value for name, value in hub_options.items() if value is not None}
    try:
        model = load_model(source, **options)
    except NeedsLibrary:
        return from_pretrained(source.as_posix(), **options, **given)
    if given:
        flag = "--" + next(iter(given)).replace("_", "-")
        raise InputError(f"Options such as {flag} apply only to a model of transformers, timm or diffusers.")
    return model
