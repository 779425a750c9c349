"""Turns whatever goes wrong with a file into a `ConversionError` that names the file and the cause."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from converters.common.errors import ConversionError, printable
from converters.formats.identify import mistake_in

_NOT_MODELS = {".html", ".xml", ".svg", ".md", ".txt", ".log", ".py", ".png", ".jpg"}


def _cause(error: Exception) -> str:
    match error:
        case ConversionError():
            return str(error).rstrip(".")
        case OSError():
            return str(error.strerror or error)
        case RecursionError():
            return "it nests too deeply"
        case MemoryError():
            return "it is damaged or cut short, or too large to fit in memory"
    return f"it is damaged or cut short ({type(error).__name__}: {error})"  # a parser may raise nearly anything


def _suspects(folder: Path) -> str:
    """A file that failed to download has no format, so it is passed over when a folder is searched."""
    with contextlib.suppress(OSError):
        files = [path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith(".")]
        found = [(path.name, cause) for path in files if path.suffix not in _NOT_MODELS and (cause := mistake_in(path))]
        return printable("".join(f" See {name!r}: {cause}." for name, cause in found[:3]))
    return ""


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """For code that reads `path`, and does nothing else."""
    try:
        yield
    except Warning:  # the user has turned warnings into errors
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, ConversionError) else error
        raise ConversionError(printable(f"Cannot read {path}: {_cause(error)}.") + _suspects(path)) from cause


@contextlib.contextmanager
def converting(path: Path | None) -> Iterator[None]:
    """For code that works on what was read from `path`, or from a live module. A failure here is not the file's."""
    try:
        yield
    except ConversionError as refusal:
        if path is None:
            raise
        raise ConversionError(f"{printable(str(path))}: {refusal}{_suspects(path)}") from refusal.__cause__
    except Warning:  # the user has turned warnings into errors
        raise
    except RecursionError as error:
        raise ConversionError(printable(f"Cannot convert {path or 'this model'}: it nests too deeply.")) from error
    except Exception as error:
        raise ConversionError(
            printable(
                f"fusedops failed while converting {path or 'this model'} ({type(error).__name__}: {error}). "
                "If the model runs in its own framework, this is a bug in fusedops: please report it."
            )
        ) from error


@contextlib.contextmanager
def blaming_part(path: Path) -> Iterator[None]:
    """For a file that another one needs, inside `blaming` for that one."""
    try:
        yield
    except Exception as error:
        cause = _cause(error) if isinstance(error, OSError) else mistake_in(path) or _cause(error)
        raise ConversionError(f"{path.name!r} is at fault: {cause}") from error
