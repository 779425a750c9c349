"""Replaces a file, or a set of files, so that a reader never finds a mixture of the old and the new.

The new files are written into a hidden workspace beside their place, which also catches the temporary files of the
library that writes them. A failure or a full disk therefore leaves the old files as they were. Once all are on the
disk, they are renamed into place while the folder is locked.

Each set has an *entry*, the file that a reader opens first and cannot do without. It arrives last. If the old entry
would give a mixture with the new files, it leaves before they come, so a kill in between gives an error.
"""

import contextlib
import filecmp
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors

from converters.common.errors import ConversionError, printable
from converters.export.locking import is_abandoned, locked

_FOLDER_LOCK = ".fusedops.lock"
_WORKSPACE = re.compile(r"\.fusedops-[0-9a-f]{16}\.partial")
_LOCK, _NEW, _OLD = "lock", "new", "old"  # inside a workspace


@contextlib.contextmanager
def replacing(entry: Path, *, stale: str = "", check: Callable[[], object] = lambda: None) -> Iterator[Path]:
    """Gives a path to write instead of `entry`. That file, and all others below its folder, then replace the old ones.

    Args:
      entry: the file that a reader opens first.
      stale: a regular expression for the names of earlier files that must go, unless they are written again.
      check: raises if the folder holds something that the new files must not lie beside. It is called before writing,
        and again while no other writer can change the folder.
    """
    folder = entry.parent
    workspace = folder / f".fusedops-{secrets.token_hex(8)}.partial"
    try:
        check()
        _clear_leftovers(folder)  # they may be what has filled the disk
        workspace.mkdir(mode=0o700)
        with locked(workspace / _LOCK):
            (workspace / _NEW).mkdir()
            (workspace / _OLD).mkdir()
            partial = workspace / _NEW / entry.name
            partial.touch()
            usual_mode = partial.stat().st_mode
            yield partial
            _sync(workspace / _NEW)
            with locked(folder / _FOLDER_LOCK):
                check()
                _copy_permissions(workspace / _NEW, entry, usual_mode)
                _switch(workspace, entry, stale)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConversionError(printable(f"Cannot write {entry}: {getattr(error, 'strerror', 0) or error}.")) from error
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConversionError(printable(f"Cannot make the folder {folder}: {error.strerror}.")) from error


def _clear_leftovers(folder: Path) -> None:
    """Removes the workspaces of writers that were killed."""
    for path in folder.glob(".*.partial"):
        # A writer makes `new` after it has taken its lock. Until then it would look dead.
        if _WORKSPACE.fullmatch(path.name) and os.path.isdir(path / _NEW) and is_abandoned(path / _LOCK):
            shutil.rmtree(path, ignore_errors=True)


def _files_in(new: Path) -> list[str]:
    return sorted(path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file())


def _sync(new: Path) -> None:
    for name in _files_in(new):
        with (new / name).open("rb+") as written:
            os.fsync(written.fileno())


def _copy_permissions(new: Path, entry: Path, usual_mode: int) -> None:
    """Gives each file those of the one that it replaces, or else the entry's. safetensors makes its files private."""
    for name in _files_in(new):
        earlier = [old for old in (entry.parent / name, entry) if old.is_file()]
        (new / name).chmod(earlier[0].stat().st_mode if earlier else usual_mode)


def _switch(workspace: Path, entry: Path, stale: str) -> None:
    folder, new, old = entry.parent, workspace / _NEW, workspace / _OLD
    others = [name for name in _files_in(new) if name != entry.name]
    present = sorted(path.name for path in folder.iterdir() if not path.is_dir())
    for name in (name for name in others if "/" in name):
        (old / name).parent.mkdir(exist_ok=True)
        (folder / name).parent.mkdir(exist_ok=True)
        present += [name] * (folder / name).is_file()
    outdated = [name for name in present if re.fullmatch(stale, name) and name not in (*others, entry.name)]
    added = [name for name in others if name not in present]
    changed = [name for name in others if name in present and not _are_equal(new / name, folder / name)]

    # Unless a file that the old entry reads has changed, replacing the entry is the one step from old to new.
    leaving = [name for name in (*outdated, entry.name, *changed) if name in present] if changed else []
    moves = [(folder / name, old / name) for name in leaving]
    moves += [(new / name, folder / name) for name in (*added, *changed, entry.name)]
    _move_all(moves)
    for name in outdated:
        with contextlib.suppress(PermissionError):  # on Windows a reader may have it open; the next save tries again
            (folder / name).unlink(missing_ok=True)


def _are_equal(new: Path, old: Path) -> bool:
    return old.is_file() and filecmp.cmp(new, old, shallow=False)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Renames the files in order. If one fails, or the user interrupts, those before it are moved back."""
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        last_source, _ = moves[-1]
        if last_source.exists():  # otherwise the switch is complete
            for source, target in reversed(moves):
                if not os.path.lexists(source):
                    target.replace(source)
        raise
