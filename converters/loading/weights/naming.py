"""From a checkpoint's names to the module's: wrappers, prefixes and the user's renaming."""

import collections
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from converters.common.errors import ConversionError

Rename = Mapping[str, str | None] | Callable[[str], str | None]

# Keys under which training scripts put a state dict.
_CONTAINERS = re.compile(
    r"((model|net|network|module)(_?state(_?dict)?|_weights)?|state(_?dict)?|weights|params)\.", re.I
)
# What DataParallel, `torch.compile` and others insert, around the model or around any part of it.
_INSERTED = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


class Naming:
    """Translates source names for a module that looks for the names `wanted`."""

    def __init__(self, wanted: Collection[str], rename: Rename | None) -> None:
        self._wanted = wanted
        self._inserted = _INSERTED - {part for name in wanted for part in name.split(".")}
        self._rename = rename if callable(rename) else _replacing(rename or {})

    def _unwrap(self, name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in self._inserted)

    def below(self, names: Iterable[str], prefix: str) -> dict[str, str]:
        """Each of `names` under `prefix`, with its name in the bare model."""
        return {name: plain.removeprefix(prefix) for name in names if (plain := self._unwrap(name)).startswith(prefix)}

    def translate(self, names: Iterable[str], prefix: str) -> dict[str, str]:
        """For each of `names` under `prefix`, the module's name and the source's."""
        translated: dict[str, str] = {}
        for name, plain in self.below(names, prefix).items():
            if (new := self._rename(plain)) is None:
                continue
            if translated.setdefault(new, name) != name:
                raise ConversionError(f"Both {translated[new]!r} and {name!r} would be loaded as {new!r}.")
        return translated

    def find_prefix(self, names: Collection[str], given: str | None) -> str:
        """`given`, behind whichever of the usual containers holds most of the wanted names."""
        given = self._unwrap(given.strip(".") + ".").lstrip(".") if given else ""
        candidates = {given: None}
        for name in map(self._unwrap, names):
            end = 0
            while match := _CONTAINERS.match(name, end):
                end = match.end()
                candidates[name[:end] + given] = None
        hits = {prefix: len(self.translate(names, prefix).keys() & self._wanted) for prefix in candidates}
        best = [prefix for prefix, count in hits.items() if count == max(hits.values())]
        if len(best) > 1 and given not in best:
            raise ConversionError(f"The weights fit under several prefixes. Pass one of {best} as `prefix`.")
        return best[0]

    def better_prefixes(self, names: Iterable[str], hits: int) -> list[str]:
        """The prefixes under which most wanted names are found, if that is more than `hits`."""
        counts = collections.Counter[str]()
        for name in map(self._unwrap, names):
            starts = [0, *(end + 1 for end, char in enumerate(name) if char == ".")]
            counts.update(name[:start] for start in starts if name[start:] in self._wanted)
        most = max(counts.values(), default=0)
        return [prefix for prefix, count in counts.items() if count == most > hits]


def _replacing(table: Mapping[str, str | None]) -> Callable[[str], str | None]:
    """Replaces whole dotted parts anywhere in a name, the longest first. None drops the tensor."""
    table = {old.strip("."): new and new.strip(".") for old, new in table.items()}
    choices = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^.])(?:{choices})(?![^.])" if table else "(?!)")

    def rename(name: str) -> str | None:
        if any(table[old] is None for old in pattern.findall(name)):
            return None
        return ".".join(filter(None, pattern.sub(lambda match: table[match[0]] or "", name).split(".")))

    return rename
