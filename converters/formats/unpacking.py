"""Finds the model in a download: a `.tar` or a `.tar.gz`, or a folder whose only model lies one level down."""

import contextlib
import gzip
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from converters.common.errors import ConversionError, printable
from converters.formats import paddle_model, torch_tar
from converters.formats.blame import blaming
from converters.formats.checkpoint import check_expansion
from converters.formats.identify import checkpoint_candidates, head_of

MAX_MEMBERS = 100_000
_CHUNK = 2**24


@contextlib.contextmanager
def located(path: Path) -> Iterator[Path]:
    """The file or the folder to read for `path`. An archive is unpacked into a folder that lasts for the block."""
    with blaming(path):
        is_archive = path.is_file() and _is_archive(path)
        found = _descend(path) if path.is_dir() else path
    if not is_archive:
        yield found
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, path.name)
        try:
            with blaming(path):
                _unpack(path, folder)
                found = _descend(folder)
            yield found
        except ConversionError as error:  # the user knows only the archive's path
            raise type(error)(str(error).replace(printable(str(folder)), printable(str(path)))) from error.__cause__


def _is_gzip(path: Path) -> bool:
    return head_of(path).startswith(b"\x1f\x8b\x08")


def _is_archive(path: Path) -> bool:
    if not _is_gzip(path):
        return torch_tar.is_tar(head_of(path)) and not torch_tar.is_checkpoint(path)
    # A safetensors file starts with a length, which may look like anything.
    with contextlib.suppress(OSError, EOFError), gzip.open(path) as stream:
        return torch_tar.is_tar(stream.read(tarfile.BLOCKSIZE))
    return False


def _unpack(path: Path, folder: Path) -> None:
    stored = path.stat().st_size
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        if _is_gzip(path):
            # Unpacked to its end first, since only the end has the checksum.
            plain = stack.enter_context(tempfile.TemporaryFile())
            with gzip.open(path) as compressed:
                _copy(compressed, plain, 0, stored)
            plain.seek(0)
            archive = stack.enter_context(tarfile.open(fileobj=plain, mode="r:"))
        else:
            archive = stack.enter_context(tarfile.open(path, "r:"))

        _extract(archive, folder, stored)


def _extract(archive: tarfile.TarFile, folder: Path, stored: int) -> None:
    """Writes only plain files, and only inside `folder`. A link becomes a copy of the member that it names."""
    written = 0
    for count, member in enumerate(archive, start=1):
        if count > MAX_MEMBERS:
            raise ConversionError(f"it holds over {MAX_MEMBERS:,} files")
        name = Path(member.name)
        if name.anchor or ".." in name.parts:
            raise ConversionError(f"its member {member.name!r} names a file outside the archive's folder")
        check_expansion("it", written + member.size, stored)
        try:
            source = archive.extractfile(member)
        except KeyError:  # a link to something that is not in the archive
            continue
        if source is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as target:
                written += _copy(source, target, written, stored)


def _copy(source: Any, target: IO[bytes], written_before: int, stored: int) -> int:
    while chunk := source.read(_CHUNK):
        target.write(chunk)
        check_expansion("it", written_before + target.tell(), stored)
    return target.tell()


def _has_model(folder: Path) -> bool:
    return bool(paddle_model.programs_in(folder) or checkpoint_candidates(folder))


def _descend(folder: Path) -> Path:
    visible = [
        path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith((".", "__MACOSX"))
    ]
    if not visible or _has_model(folder):
        return folder
    inner = list(filter(_has_model, visible))
    if len(inner) > 1:
        raise ConversionError(f"it holds several models, in the folders {[path.name for path in inner]}; name one")
    return inner[0] if inner else folder
