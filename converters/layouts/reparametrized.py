"""Weights that the source stores as several tensors: under weight norm, spectral norm or pruning."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np


def _weight_norm(output_axis: int, gain: np.ndarray, direction: np.ndarray) -> np.ndarray:
    if gain.ndim != direction.ndim:
        # Paddle stores a vector and not its axis. The first that fits is its default if several do.
        kept = direction.shape.index(gain.size) if gain.size > 1 else None
        gain = gain.reshape([size if axis == kept else 1 for axis, size in enumerate(direction.shape)])
    across = tuple(axis for axis, size in enumerate(gain.shape) if size == 1)
    return direction * gain / np.sqrt(np.square(direction).sum(across, keepdims=True))


def _spectral_norm(output_axis: int, weight: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    axis = output_axis if weight.shape[output_axis] == u.size else weight.shape.index(u.size)
    return weight / (u @ np.moveaxis(weight, axis, 0).reshape(u.size, -1) @ v)


def _pruned(output_axis: int, weight: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return weight * mask


_FORMS: dict[tuple[str, ...], Callable[..., np.ndarray]] = {
    ("{}_g", "{}_v"): _weight_norm,
    ("parametrizations.{}.original0", "parametrizations.{}.original1"): _weight_norm,
    ("{}_orig", "{}_u", "{}_v"): _spectral_norm,
    ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"): _spectral_norm,
    ("{}_orig", "{}_mask"): _pruned,
}


def spellings(name: str) -> Iterator[tuple[str, ...]]:
    """The groups of tensors that can stand for the tensor `name`, starting with itself."""
    owner, dot, leaf = name.rpartition(".")
    yield (name,)
    for form in _FORMS:
        yield tuple(owner + dot + part.format(leaf) for part in form)


def effective(
    name: str, tensors: Mapping[str, np.ndarray], output_axis: int
) -> tuple[np.ndarray, tuple[str, ...]] | None:
    """The value that the source computes for `name` in evaluation mode, and the tensors that it comes from."""
    for parts, combine in zip(spellings(name), (None, *_FORMS.values()), strict=True):
        if not all(part in tensors for part in parts):
            continue
        if combine is None:
            return tensors[name], parts
        wide = np.float64 if tensors[parts[0]].dtype == np.float64 else np.float32
        try:
            return combine(output_axis, *(tensors[part].astype(wide) for part in parts)), parts
        except (ValueError, IndexError):  # the parts do not fit one another, and are reported as unused
            continue
    return None
