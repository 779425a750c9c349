"""What `load_weights` did, or why it could not."""

import dataclasses

from converters.common.errors import printable
from converters.common.frameworks import Framework


@dataclasses.dataclass(repr=False)
class LoadReport:
    """Names are the source's, after the prefix is removed and `rename` applied."""

    framework: Framework
    prefix: str
    loaded: list[str] = dataclasses.field(default_factory=list)
    missing: list[str] = dataclasses.field(default_factory=list)
    """The module needs these and the source lacks them."""
    unused: list[str] = dataclasses.field(default_factory=list)
    """The source has these under the prefix and the module has no place for them."""
    misshapen: dict[str, str] = dataclasses.field(default_factory=dict)
    """Both have these, and each comes with the reason why it does not fit."""
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.missing or self.unused or self.misshapen)

    def details(self) -> list[str]:
        groups = {
            "missing from the source": self.missing,
            "unused by the module": self.unused,
            "misshapen": [f"{name}: {reason}" for name, reason in self.misshapen.items()],
        }
        lines = []
        for title, entries in groups.items():
            lines += [f"{len(entries)} {title}:", *(f"  {entry}" for entry in entries)] if entries else []
        return [printable(line) for line in (*lines, *self.notes)]

    def __repr__(self) -> str:
        place = f" from under {self.prefix!r}" if self.prefix else ""
        return "\n".join([f"Loaded {len(self.loaded)} {self.framework} tensors{place}.", *self.details()])
