"""Weights that the source stores as several tensors: under weight norm, spectral norm or pruning."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
Parts = tuple[np.ndarray, ...]


def _gain_shape(gain: Shape, direction: Shape) -> Shape:
    if len(gain) == len(direction):
        return gain
    # Paddle stores a vector and not its axis. The first that fits is its default if several do.
    kept = direction.index(math.prod(gain)) if math.prod(gain) > 1 else None
    return tuple(size if axis == kept else 1 for axis, size in enumerate(direction))


def _weight_norm(output_axis: int, gain: np.ndarray, direction: np.ndarray) -> np.ndarray:
    gain = gain.reshape(_gain_shape(gain.shape, direction.shape))
    across = tuple(axis for axis, size in enumerate(gain.shape) if size == 1)
    return direction * gain / np.sqrt(np.square(direction).sum(across, keepdims=True))


def _rows(output_axis: int, weight: np.ndarray, count: int) -> np.ndarray:
    axis = output_axis if weight.shape[output_axis] == count else weight.shape.index(count)
    return np.moveaxis(weight, axis, 0).reshape(count, -1)


def _spectral_norm(output_axis: int, weight: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return weight / (u @ _rows(output_axis, weight, u.size) @ v)


def _pruned(output_axis: int, weight: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return weight * mask


def _split_weight_norm(output_axis: int, weight: np.ndarray, gain: Shape, direction: Shape) -> Parts:
    across = tuple(axis for axis, size in enumerate(_gain_shape(gain, direction)) if size == 1)
    norm = np.sqrt(np.square(weight).sum(across, keepdims=True))
    return norm.reshape(gain), np.where(norm == 0, 1, weight)  # a zero direction would give NaN


def _split_spectral_norm(output_axis: int, weight: np.ndarray, shape: Shape, u: Shape, v: Shape) -> Parts:
    """The singular vectors, scaled so that the source divides by one."""
    left, singular, right = np.linalg.svd(_rows(output_axis, weight, u[0]), full_matrices=False)
    return weight, left[:, 0] / singular[0], right[0]


def _split_pruned(output_axis: int, weight: np.ndarray, *shapes: Shape) -> Parts:
    return weight, weight != 0


class _Form(NamedTuple):
    names: tuple[str, ...]
    combine: Callable[..., np.ndarray]
    split: Callable[..., Parts]


_PARAMETRIZED = "parametrizations.{}."
_FORMS = {
    "weight norm": _Form(("{}_g", "{}_v"), _weight_norm, _split_weight_norm),
    "parametrized weight norm": _Form(
        tuple(_PARAMETRIZED + name for name in ("original0", "original1")), _weight_norm, _split_weight_norm
    ),
    "spectral norm": _Form(("{}_orig", "{}_u", "{}_v"), _spectral_norm, _split_spectral_norm),
    "parametrized spectral norm": _Form(
        tuple(_PARAMETRIZED + name for name in ("original", "0._u", "0._v")), _spectral_norm, _split_spectral_norm
    ),
    "pruning": _Form(("{}_orig", "{}_mask"), _pruned, _split_pruned),
}


class Effective(NamedTuple):
    """The value that the source computes for a weight in evaluation mode, and the tensors that it comes from."""

    value: np.ndarray
    form: str
    parts: tuple[str, ...]


def spellings(name: str) -> dict[str, tuple[str, ...]]:
    """The groups of tensors that can stand for the tensor `name`, starting with itself."""
    owner, dot, leaf = name.rpartition(".")
    groups = {key: tuple(owner + dot + part.format(leaf) for part in form.names) for key, form in _FORMS.items()}
    return {"plain": (name,), **groups}


def effective(name: str, tensors: Mapping[str, np.ndarray], output_axis: int) -> Effective | None:
    for form, parts in spellings(name).items():
        if not all(part in tensors for part in parts):
            continue
        if form not in _FORMS:
            return Effective(tensors[name], form, parts)
        try:
            return Effective(_FORMS[form].combine(output_axis, *(_wide(tensors[part]) for part in parts)), form, parts)
        except (ValueError, IndexError):  # the parts do not fit one another, and are reported as unused
            continue
    return None


def split(form: str, weight: np.ndarray, shapes: Sequence[Shape], output_axis: int) -> Parts:
    """Tensors of these shapes whose effective value is `weight`."""
    return _FORMS[form].split(output_axis, _wide(weight), *shapes)


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32)
