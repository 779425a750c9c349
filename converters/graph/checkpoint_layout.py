"""Gives a model's weights the names and the shapes that they have in a checkpoint of transformers.

It follows a record that was made when the model was converted. The record lists some `Join`s, and a `View` for each
tensor of the checkpoint.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from converters.common.errors import ConversionError, printable
from converters.common.lazy import LazyArray
from converters.common.processes import gather
from converters.graph.provenance import Pretrained


class View(NamedTuple):
    """A part of a contiguous tensor, with its strides and offset in elements. Without a shape it is the whole."""

    base: str | int
    """The name of a weight in memory, or the index of a `Join`."""
    shape: Sequence[int] | None = None
    strides: Sequence[int] = ()
    offset: int = 0


class Join(NamedTuple):
    """A new tensor that concatenates some views."""

    parts: list[View]
    axis: int


def as_in_checkpoint(weights: Mapping[str, LazyArray], pretrained: Pretrained) -> dict[str, LazyArray]:
    """`weights` may lack some, such as tied copies. Those are left out of the result too."""
    if not pretrained.layout:
        return dict(weights)
    layout, shapes = json.loads(pretrained.layout), json.loads(pretrained.shapes)

    @functools.lru_cache(maxsize=1)  # the views of one stack of experts follow each other
    def whole(base: str | int) -> np.ndarray:
        return gather(lazy_base(base))

    @functools.cache
    def lazy_base(base: str | int) -> LazyArray:
        if isinstance(base, str):
            return weights[base]
        views, axis = layout["joins"][base]
        parts = [lazy_view(View(*view)) for view in views]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        dtype = np.result_type(*(part.dtype for part in parts))
        return LazyArray(tuple(shape), dtype, lambda: np.concatenate([gather(part) for part in parts], axis))

    def lazy_view(view: View) -> LazyArray:
        base = lazy_base(view.base)
        if view.shape is None:
            return base
        if isinstance(view.base, str) and list(base.shape) != shapes[view.base]:
            message = f"{view.base!r} has been resized, but the checkpoint stores it in parts. Use `export_weights`."
            raise ConversionError(printable(message))
        return LazyArray(tuple(view.shape), base.dtype, lambda: _part(whole(view.base), view))

    dropped = shapes.keys() - weights.keys()
    views = {name: View(*fields) for name, fields in layout["tensors"].items()}
    return {name: lazy_view(view) for name, view in views.items() if view.base not in dropped}


def _part(base: np.ndarray, view: View) -> np.ndarray:
    # Unlike `as_strided`, this checks the bounds. The record may have come from a file.
    strides = [stride * base.itemsize for stride in view.strides]
    return np.ndarray(view.shape or (), base.dtype, base.ravel().view(np.uint8), view.offset * base.itemsize, strides)
