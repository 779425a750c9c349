"""A result that an operator describes without computing it."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(eq=False)
class Deferred:
    """An array that is computed only if something reads its elements."""

    shape: tuple[int, ...]
    dtype: Any
    compute: Callable[[], Any]
    structure: Any = None
    """What is known of it without, such as a `Mask`."""
