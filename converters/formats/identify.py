"""Tells a file's container from its first bytes, and which files in a folder are the checkpoint."""

import contextlib
from pathlib import Path

from converters.common.errors import ConversionError
from converters.formats import shards, torch_tar
from converters.formats.containers import CONTAINERS

# Pickles that trainers write beside the weights.
_TRAINER_STATE = ("training_args", "optimizer", "scheduler", "rng_state", "scaler", "trainer_state")

_MISTAKES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<": "it is an HTML or XML page, perhaps an error from a download",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
    b"\x93NUMPY": "it is a single `.npy` array; read it with `numpy.load`",
}


def head_of(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(512)


def _sniff(head: bytes) -> str | None:
    return next((name for name, container in CONTAINERS.items() if container.matches(head)), None)


def mistake_in(path: Path) -> str | None:
    """What the file is instead of a model, if that is one of the usual things."""
    if not (head := head_of(path)):
        return "the file is empty"
    causes = (cause for start, cause in _MISTAKES.items() if head.lstrip().startswith(start))
    return None if _sniff(head) else next(causes, None)


def container_of(path: Path) -> str:
    if container := _sniff(head_of(path)):
        return container
    raise ConversionError(
        mistake_in(path) or f"its content is not that of any known container ({', '.join(CONTAINERS)})"
    )


def _is_index(path: Path) -> bool:
    with contextlib.suppress(ValueError):
        return shards.weight_map(path) is not None
    return path.name.endswith(".index.json")  # so that reading it says what is wrong


def checkpoint_in(folder: Path) -> Path | list[Path]:
    """The one file to read, or the files of a Paddle checkpoint that has one for each variable."""
    candidates = checkpoint_candidates(folder)
    if not candidates:
        raise ConversionError("the folder holds no checkpoint")
    if container_of(candidates[0]) == "Paddle tensors":
        return candidates
    if len(candidates) > 1:
        raise ConversionError(f"it holds several checkpoints; name one of {[path.name for path in candidates]}")
    return candidates[0]


def checkpoint_candidates(folder: Path) -> list[Path]:
    found: dict[str | None, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if (
            path.is_file()
            and not path.name.startswith((".", *_TRAINER_STATE))
            and path.suffix not in (".pdopt", ".info")
        ):
            found.setdefault(_sniff(head_of(path)), []).append(path)
    indexes = [path for path in found.pop("JSON", []) if _is_index(path)]
    variables = found.pop("Paddle tensors", [])
    # An archive beside a checkpoint is usually the download that it came from.
    found["tar"] = list(filter(torch_tar.is_checkpoint, found.get("tar", [])))
    others = [path for container in CONTAINERS for path in found.get(container, [])]

    # A model hub's folder often holds the same weights in several formats.
    safe_indexes = [path for path in indexes if "safetensors" in path.name]
    return safe_indexes or indexes or found.get("safetensors") or others or variables
