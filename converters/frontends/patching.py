"""Replaces parts of another library for a while. Each library's `patches.py` says which parts, and why."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

from converters.common.errors import ConversionError


class PatchFailed(ConversionError):
    """A patch did not take hold, so what is captured without it cannot be trusted."""

    def __init__(self, library: ModuleType, purpose: str) -> None:
        name = library.__name__
        super().__init__(
            f"fusedops cannot {purpose} with {name} {library.__version__}, whose internals are not those that it "
            f"knows. Upgrade fusedops, or install an earlier version of {name}."
        )


@contextlib.contextmanager
def patched(library: ModuleType, path: str, replacement: Any) -> Iterator[None]:
    """Replaces the attribute at the dotted `path` below `library`."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(mock.patch(f"{library.__name__}.{path}", replacement))
        except (AttributeError, ImportError, TypeError) as error:
            raise PatchFailed(library, f"replace `{path}`") from error
        yield
