"""The error type, and how text from a file is shown."""


class ConversionError(Exception):
    """A file or a model cannot be converted. The message names the cause."""


class InputError(ConversionError, ValueError):
    """A converted model was called with inputs that its source refuses too."""


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a name from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
