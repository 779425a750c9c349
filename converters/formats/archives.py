"""Zip archives, which hold PyTorch's files and NumPy's."""

import zipfile
from pathlib import Path

from converters.errors import ConversionError

MAX_EXPANSION = 100
_ALWAYS_ALLOWED = 2**30


def open_archive(path: Path) -> zipfile.ZipFile:
    """Opens `path`, and refuses a zip bomb before reading any member."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ConversionError("it starts as a zip archive but has no valid end; it may have been cut short") from error
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > max(_ALWAYS_ALLOWED, MAX_EXPANSION * path.stat().st_size):
        archive.close()
        raise ConversionError(f"it would unpack to {unpacked:,} bytes, over {MAX_EXPANSION} times its size")
    for member in archive.infolist():
        if member.CRC == 0:  # `torch.save` can be told to write no checksums; zipfile checks none that is absent
            del member.CRC
    return archive
