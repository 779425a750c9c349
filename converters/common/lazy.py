"""An array that is computed each time that it is read, so that an export holds only one tensor at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Any]
    """Returns a NumPy or a JAX array."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def computed(array: Any) -> Any:
    """Any other array stays as it is."""
    return array.read() if isinstance(array, LazyArray) else array
