"""A JSON index that spreads one checkpoint over the files beside it."""

import json
from collections.abc import Callable
from pathlib import Path

from converters.common.errors import ConversionError
from converters.formats.checkpoint import Checkpoint


def weight_map(path: Path) -> dict[str, str] | None:
    """Each tensor's shard, or None if this JSON file is no index."""
    document = json.loads(path.read_bytes())
    return document.get("weight_map") if isinstance(document, dict) else None


def read(path: Path, read_shard: Callable[[Path], Checkpoint]) -> Checkpoint:
    if (places := weight_map(path)) is None:
        raise ConversionError("it is JSON, but not an index of shards: it has no `weight_map`")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise ConversionError("its `weight_map` must map each tensor's name to a file's name")
    files = dict.fromkeys(places.values())
    # By name alone, as the Hugging Face cache links each shard to a file elsewhere.
    if outside := [file for file in files if Path(file).anchor or ".." in Path(file).parts]:
        raise ConversionError(f"its shard {outside[0]!r} is outside its folder")
    if missing := [file for file in files if not (path.parent / file).is_file()]:
        raise ConversionError(f"these shards are missing: {', '.join(map(repr, missing))}")

    shards = {file: read_shard(path.parent / file) for file in files}
    for name, file in places.items():
        if name not in shards[file]:
            raise ConversionError(f"it places {name!r} in {file!r}, which does not hold it")
    tensors = {name: shards[file][name] for name, file in places.items()}
    framework = next((shard.framework for shard in shards.values() if shard.framework), None)
    aliases = {dropped: kept for shard in shards.values() for dropped, kept in shard.aliases.items()}
    return Checkpoint(tensors, "sharded-index", framework, aliases)
