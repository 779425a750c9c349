"""What every command prints through."""

import contextlib
import warnings
from collections.abc import Iterator

import typer
from rich.console import Console
from rich.text import Text

from converters.common.errors import ConversionError, printable

console = Console(highlight=False)
_stderr = Console(stderr=True, soft_wrap=True)


def literal(text: object, style: str = "") -> Text:
    """Text from a file, which neither rich nor the terminal may interpret."""
    return Text(printable(str(text)), style)


def _complain(label: str, style: str, message: object) -> None:
    _stderr.print(Text(label, style), Text("\n").join(map(literal, str(message).split("\n"))))


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Shows a warning or a `ConversionError` as its message alone. Any other error is a bug, and keeps its trace."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _complain("Warning:", "bold yellow", message)
        try:
            yield
        except ConversionError as error:
            _complain("Error:", "bold red", error)
            raise typer.Exit(1) from None
