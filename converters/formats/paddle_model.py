"""A Paddle inference model: a program, the weights beside it, and perhaps their structured names."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from converters.common.errors import ConversionError, printable
from converters.formats import paddle_desc, paddle_int16, paddle_nb, paddle_pir, paddle_tensors, pickles
from converters.formats.blame import blaming_part
from converters.formats.checkpoint import Checkpoint
from converters.formats.identify import head_of
from converters.formats.mapping import map_file
from converters.formats.paddle_program import Program

_DIALECTS = (paddle_desc, paddle_pir, paddle_nb)
_SUFFIXES = (".json", ".pdmodel", ".nb")
"""In the order in which they are tried. Paddle 3 itself takes the `.json`."""
_COMBINED = ("__params__", "params")
"""What Paddle 1.x models call the one file of their weights."""


def _parser(path: Path) -> Callable[[bytes], Program] | None:
    head = head_of(path) if path.is_file() else b""
    return next((dialect.parse for dialect in _DIALECTS if dialect.is_program(head)), None)


class Files(NamedTuple):
    program: Path
    weights: Path | None = None
    """Set if the user named them. Otherwise they are looked for beside the program."""


def _with_prefix(prefix: Path) -> Path | None:
    return next(filter(_parser, (Path(f"{prefix}{suffix}") for suffix in _SUFFIXES)), None)


def programs_in(folder: Path) -> list[Path]:
    """One for each prefix."""
    found = {path.stem: path for path in sorted(folder.iterdir()) if _parser(path)}
    return [_with_prefix(folder / stem) or path for stem, path in found.items()]


def _in_folder(folder: Path) -> Path | None:
    programs = programs_in(folder)
    if len(programs) > 1:
        raise ConversionError(f"it holds several programs; name one of {[path.name for path in programs]}")
    return programs[0] if programs else None


def find_model(path: Path) -> Files | None:
    """The model that `path` is the program, the weights, the prefix or the folder of."""
    weights = None
    if path.is_dir():
        program = _in_folder(path)
    elif not path.exists():
        program = _with_prefix(path)
    elif _parser(path):
        program = path
    elif paddle_tensors.is_record(head_of(path)):
        weights = path
        program = _in_folder(path.parent) if path.name in _COMBINED else _with_prefix(path.with_suffix(""))
    else:
        program = None
    return Files(program, weights) if program else None


def _warn_of_other_dialect(program: Path) -> None:
    """Exporting over an older model replaces its weights, but leaves a program in the other dialect where it is."""
    other_suffix = {".json": ".pdmodel", ".pdmodel": ".json"}.get(program.suffix)
    if other_suffix and _parser(other := program.with_suffix(other_suffix)):
        message = (
            f"The folder has both {program.name!r} and {other.name!r}, and the weights may belong to only one "
            f"of them. {program.name!r} was read. Name the other file to read that, or delete the stale one."
        )
        warnings.warn(printable(message), stacklevel=1)


def _read_part(path: Path) -> list[np.ndarray]:
    with blaming_part(path):
        return paddle_tensors.read_records(path)


def _records(path: Path, names: list[str]) -> list[np.ndarray]:
    folder = path.parent
    combined = [path.with_suffix(".pdiparams"), *(folder / name for name in _COMBINED)]
    if found := next(filter(Path.is_file, combined), None):
        return _read_part(found)
    if outside := [name for name in names if Path(name).anchor or ".." in Path(name).parts]:
        raise ConversionError(f"the variable {outside[0]!r} names a file outside the model's folder")
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ConversionError(
            f"its weights are missing: beside it is neither {combined[0].name!r} nor a file named {missing[0]!r}"
        )
    return [record for name in names for record in _read_part(folder / name)]


def _weights(files: Files, program: Program) -> dict[str, np.ndarray]:
    """Records have no names, so only their number and their sizes can show that they belong to another program."""
    names = program.stored
    records = []
    if files.weights:
        records = _read_part(files.weights)
    elif names:
        records = _records(files.program, names)
    if len(records) != len(names):
        raise ConversionError(f"it needs {len(names)} tensors, but the weights beside it hold {len(records)}")
    for name, record in zip(names, records, strict=True):
        shape = program.variables[name].shape
        if None not in shape and [size for size in shape if size != 1] != list(record.squeeze().shape):
            raise ConversionError(f"it declares {name!r} as {shape}, but the weights beside it have {record.shape}")
    return dict(zip(names, records, strict=True))


def _structured_names(path: Path) -> dict[str, str]:
    info = path.with_suffix(".pdiparams.info")
    if not info.is_file():
        return {}
    with blaming_part(info), info.open("rb") as stream:
        entries = pickles.unpickle(stream, {})
        return {name: str(entry["structured_name"]) for name, entry in entries.items() if "structured_name" in entry}


def read_program(files: Files) -> Program:
    """With its weights."""
    path = files.program
    parse = _parser(path)
    assert parse is not None
    _warn_of_other_dialect(path)
    with path.open("rb") as stream:
        # A `.nb` file holds its own weights.
        mapped = map_file(stream) if parse is paddle_nb.parse else None
        data = stream.read() if mapped is None else b""
        program = dataclasses.replace(parse(data), data=data) if mapped is None else paddle_nb.parse(mapped)
    weights = program.weights if program.weights and not files.weights else _weights(files, program)
    return paddle_int16.decode(dataclasses.replace(program, weights=weights, structured_names=_structured_names(path)))


def read(files: Files) -> Checkpoint:
    program = read_program(files)
    return Checkpoint(program.weights, program.format, "paddle")
