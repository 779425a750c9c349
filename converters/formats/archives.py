"""Zip archives, which hold PyTorch's files and NumPy's."""

import io
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from converters.common.errors import ConversionError
from converters.formats.checkpoint import check_expansion, check_fits, read_into
from converters.formats.mapping import CHUNK

_NO_END = "it starts as a zip archive but has no valid end; it may have been cut short"


def open_archive(path: Path) -> zipfile.ZipFile:
    """Refuses a zip bomb before reading any member."""
    return _open(path, path.stat().st_size)


def open_nested_archive(data: bytes) -> zipfile.ZipFile:
    """PyTorch does not compress these. One that is could multiply the limit on the outer archive."""
    archive = _open(io.BytesIO(data), len(data))
    check_fits("an archive inside it", sum(member.file_size for member in archive.infolist()), len(data))
    return archive


def member_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo, mapped: np.ndarray | None) -> np.ndarray:
    """If the archive's file is `mapped`, a member that is not compressed is a view of that."""
    with archive.open(member) as stream:
        if mapped is None or archive.fp is None or member.compress_type != zipfile.ZIP_STORED:
            return read_into(stream, np.empty(member.file_size, np.uint8))
        start = archive.fp.tell()  # opening a member reads just its header
        while stream.read(CHUNK):  # at the end, zipfile compares the checksum
            pass
    check_fits("a member", member.file_size, min(member.compress_size, len(mapped) - start))
    return mapped[start : start + member.file_size]


def _open(file: Path | IO[bytes], stored: int) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ConversionError(_NO_END) from error
    # Without its own end, zipfile may find that of an archive inside it.
    if min((member.header_offset for member in archive.infolist()), default=0) != 0:
        raise ConversionError(_NO_END)
    check_expansion("it", sum(member.file_size for member in archive.infolist()), stored)
    for member in archive.infolist():
        if member.CRC == 0:  # `torch.save` can be told to write no checksums; zipfile checks none that is absent
            del member.CRC
    return archive
