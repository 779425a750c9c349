"""What a module remembers of its source. The way back and the int8 table need it; running the model does not."""

import dataclasses
import functools
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from converters.formats.checkpoint import Framework


class Outline(NamedTuple):
    """A source tensor without its values."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> "Outline":
        return cls(name, array.dtype.name, array.shape)


class Spare(NamedTuple):
    """A source tensor that no Variable holds. A module keeps these as `_spare`, where they cost `jit` nothing."""

    outline: Outline
    data: bytes

    @classmethod
    def of(cls, name: str, array: np.ndarray) -> "Spare":
        return cls(Outline.of(name, array), array.tobytes())

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.outline.dtype).reshape(self.outline.shape).copy()


class Step(NamedTuple):
    """An operator of the source that says something about the ranges of its tensors."""

    kind: str
    """One of "keep", "concat", "affine" and "unsigned"."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    factor: float = 1.0
    offset: float = 0.0


@dataclasses.dataclass(frozen=True, repr=False)
class Source:
    """The `_source` of a whole converted model."""

    framework: Framework
    records: tuple[Outline, ...] = ()
    """What a `.pdiparams` for its program holds, in order."""
    structured_names: tuple[tuple[str, str], ...] = ()
    """For each of those, its name in the state dict of the layer that the program was exported from."""
    is_encoded: bool = False
    """Whether its program reads weights as Paddle-Lite's int16."""
    steps: tuple[Step, ...] = ()
    names: tuple[tuple[str, str], ...] = ()
    """Each name of a computed tensor, with the one that `steps` use for it."""
    listed: frozenset[str] = frozenset()
    """The names that a table of scales shows."""
    thresholds: tuple[tuple[str, float], ...] = ()
    """The largest magnitudes that the file records."""
    file: str = dataclasses.field(default="", compare=False)
    """For errors. It is not saved."""

    @functools.cached_property
    def _hash(self) -> int:  # `jit` asks at every call
        return hash((self.records, self.steps, self.names))

    def __hash__(self) -> int:
        return self._hash


@dataclasses.dataclass(frozen=True, repr=False)
class Loaded:
    """The `_loaded` of a module that `load_weights` has filled."""

    framework: Framework
    slots: tuple[tuple[str, str, tuple[Outline, ...]], ...]
    """A slot's name, the spelling in which the source had it, and those tensors."""
    spare: tuple[Spare, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.slots)

    def __hash__(self) -> int:
        return self._hash
