"""How a window slides over a channels-last image, and what each of its taps reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

Image = Float[Array, "_batch *_space _channels"]


class Geometry(NamedTuple):
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(
        cls, size: Sequence[int], window: Sequence[int], strides: Sequence[int],
        padding: str | Sequence[tuple[int, int]], dilation: Sequence[int] | None,
    ) -> "Geometry":  # fmt: skip
        unpadded = cls(tuple(window), tuple(strides), (), tuple(dilation or (1,) * len(window)))
        if isinstance(padding, str):
            padding = lax.padtype_to_pads(size, (unpadded.reach + 1).tolist(), strides, padding)
        return unpadded._replace(padding=tuple((before, after) for before, after in padding))

    def result_size(self, size: Sequence[int]) -> list[int]:
        return (-((self.reach - size - np.sum(self.padding, 1)) // self.strides)).tolist()

    def input_size(self, result_size: Sequence[int]) -> list[int]:
        """The smallest size that gives this result."""
        return (np.subtract(result_size, 1) * self.strides + 1 + self.reach - np.sum(self.padding, 1)).tolist()

    def transposed(self) -> "Geometry":
        """With the padding that the transposed convolution puts round its spread-out input, or the other way round."""
        margins = self.reach[:, None] - np.array(self.padding)
        return self._replace(padding=tuple(map(tuple, margins.tolist())))

    @property
    def is_contiguous(self) -> bool:
        """Whether it skips and crops nothing."""
        return max(*self.strides, *self.dilation) == 1 and bool(np.min(self.padding) >= 0)

    @property
    def reach(self) -> np.ndarray:
        return np.subtract(self.window, 1) * self.dilation

    @property
    def before(self) -> np.ndarray:
        return np.array(self.padding)[:, 0]


def pad(x: Image, before: ArrayLike, after: ArrayLike, between: ArrayLike = 0) -> Image:
    spatial = np.broadcast_to(np.stack(np.broadcast_arrays(before, after, between), -1), (x.ndim - 2, 3))
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *map(tuple, spatial.tolist()), (0, 0, 0)])


def shifted_slices(x: Image, g: Geometry) -> list[Image]:
    """What each tap reads, in the order of the kernel's own."""
    x = pad(x, *np.transpose(g.padding)) if np.any(g.padding) else x
    return tap_slices(x, (1, *g.window, 1), (1, *g.strides, 1), (1, *g.dilation, 1))


def tap_slices(x: Array, window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]) -> list[Array]:
    """The same for a window over every axis, without padding."""
    span = x.shape - np.subtract(window, 1) * dilation
    starts = (np.multiply(tap, dilation) for tap in np.ndindex(*window))
    return [lax.slice(x, [*start], [*(start + span)], strides) for start in starts]
