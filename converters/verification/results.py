"""What one run gives, whichever framework made it."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from converters.common.frameworks import Framework
from converters.common.trees import nested_map
from converters.formats.arrays import to_numpy
from fusedops.ragged import Ragged

Call = tuple[str, int]
"""A layer's path, and which of its calls this is."""


class Draw(NamedTuple):
    """A place at which a step of training draws random numbers."""

    layer: str
    kind: str
    rate: float | None

    def __str__(self) -> str:
        return self.kind if self.rate is None else f"{self.kind} {self.rate:.4g}"


@dataclasses.dataclass
class Results:
    framework: Framework | None = None
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)
    layers: dict[Call, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    """The floating-point results of each call, in the order in which the calls end."""
    gradients: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """Of the outputs under `cotangent`: for "input 0" and so on, and for the weights as the source has them.

    A complex output counts as its pairs of reals. The gradient for a complex number is PyTorch's, not its conjugate.
    """
    state: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """After a step of training: the buffers, and the weights, which a forward pass may write to."""
    parameters: dict[str, int] | None = None
    """The size of each of the source's, by its name."""
    draws: list[Draw] = dataclasses.field(default_factory=list)
    running: list[str] = dataclasses.field(default_factory=lambda: [""])
    """The paths of the calls that are under way, where the framework tells."""
    only_traced: set[int] = dataclasses.field(default_factory=set)
    """The calls that JAX traced but never ran, as in a compiled branch. The later ones then have wrong numbers."""
    _calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def note_host_draw(self) -> None:
        if (draw := Draw(self.running[-1], "from NumPy or `random`", None)) not in self.draws:
            self.draws.append(draw)

    def next_call(self, path: str) -> list[np.ndarray]:
        self._calls[path] += 1
        return self.layers.setdefault((path, self._calls[path]), [])

    def add_call(self, path: str, returned: Any) -> None:
        self.next_call(path).extend(to_numpy(tensor).copy() for tensor in tensors_in(returned) if is_float(tensor))


def as_call(inputs: Sequence[Any], keywords: Sequence[str]) -> tuple[tuple, dict[str, Any]]:
    """All inputs travel as one list, whose last ones go by these names."""
    positional = len(inputs) - len(keywords)
    return tuple(inputs[:positional]), dict(zip(keywords, inputs[positional:], strict=True))


def tensors_in(nest: Any) -> list[Any]:
    """In the source's order, which `jax.tree.leaves` would not keep for a dict."""
    found: list[Any] = []
    plain = list(nest.values()) if isinstance(nest, dict) else nest  # an output class need not take a dict
    nested_map(found.append, plain)
    return [leaf for leaf in found if hasattr(leaf, "shape") or isinstance(leaf, Ragged)]


def is_float(tensor: Any) -> bool:
    """Complex numbers count too."""
    name = str((tensor.values if isinstance(tensor, Ragged) else tensor).dtype).lower()
    return "float" in name or "complex" in name


def varied(inputs: Sequence[Any]) -> list[int]:
    """The inputs that get a gradient. A mask of infinities does not."""
    floats = (index for index, x in enumerate(inputs) if hasattr(x, "shape") and is_float(x))
    return [index for index in floats if jnp.isfinite(to_numpy(inputs[index])).all()]


def cotangent(index: int, shape: Sequence[int]) -> np.ndarray:
    return np.random.default_rng(index).standard_normal(tuple(shape), np.float32) / math.sqrt(math.prod(shape) or 1)


class Step(NamedTuple):
    """A node of a flat graph, with the paths of the layers that it lies in, outermost first."""

    node: Hashable
    scopes: Sequence[str]


def layer_results(
    steps: Iterable[Step], users: Callable[[Any], Iterable[tuple[Any, Any]]]
) -> Iterator[tuple[str, list]]:
    """Each call of a layer in a flat graph, with the values that leave it. `users` pairs values and readers."""
    open_calls: dict[str, list[Any]] = {}
    for node, scopes in [*steps, Step(None, ())]:
        for path in [path for path in reversed(open_calls) if path not in scopes]:
            inside = set(nodes := open_calls.pop(path))
            yield path, list({value: None for made in nodes for value, user in users(made) if user not in inside})
        for path in scopes:
            open_calls.setdefault(path, []).append(node)
