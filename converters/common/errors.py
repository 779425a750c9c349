"""The error and warning types, and help with their messages."""

import difflib
from collections.abc import Collection


class ConversionError(Exception):
    """Raised when a file cannot be read, or a model cannot be converted or exported. The message names the cause.

    Examples:
      >>> try:
      ...     converters.read_checkpoint("missing.pt")
      ... except converters.ConversionError as error:
      ...     print(error)
      Cannot read missing.pt: No such file or directory.
    """


class ConversionWarning(UserWarning):
    """Warns that a converted model will not run or train exactly as its source does. The message says what to do.

    Examples:
      To treat every such difference as an error:

      >>> import warnings
      >>> from importlib.resources import files
      >>> with warnings.catch_warnings(action="error", category=converters.ConversionWarning):
      ...     model = converters.load_model(files("converters.cli.digits") / "traced.pt")
    """


class InputError(ConversionError, ValueError):
    """An argument is wrong, such as an input that the source refuses too."""


class UnknownSize(ConversionError):
    """The size of an operator's result depends on values, and JAX is tracing."""


class NeedsLibrary(ConversionError):
    """`load_model` was given what only `from_pretrained` can convert."""


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a name from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def closest_names(name: str, known: Collection[str]) -> list[str]:
    """What to offer for a name that is not known: the few that are most like it, or else the first few."""
    return difflib.get_close_matches(name, known, n=5, cutoff=0.4) or sorted(filter(None, known))[:10]
