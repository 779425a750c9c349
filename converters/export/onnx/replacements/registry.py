"""The table of replacements."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from converters.layers.watching import watch

Function = TypeVar("Function", bound=Callable[..., Any])

_REPLACEMENTS: dict[Any, list[tuple[int, Callable[..., Any]]]] = collections.defaultdict(list)


def replaces(*originals: Any, since: int = 0) -> Callable[[Function], Function]:
    """Registers a replacement. Of several for one original, the first that applies is used.

    Args:
      *originals: kernels with a `boundary`, names of graph operators, or classes of layers. The replacement of a layer
        gets the layer as its first argument.
      since: the opset that it needs.
    """

    def register(function: Function) -> Function:
        for original in originals:
            _REPLACEMENTS[original].append((since, function))
        return function

    return register


def is_traced_float(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.floating)


def check_equal(*sizes: Any) -> None:
    """A `node` checks no shapes. An export learns from such errors which of its inputs' sizes belong together."""
    if any(size != sizes[0] for size in sizes):
        raise ValueError(f"The sizes {sizes} must be equal.")


@dataclasses.dataclass(frozen=True)
class Replacer:
    """The exporter that `fusedops.kernels.boundaries.exporting` takes."""

    max_opset: int
    is_enabled: bool = True

    def __call__(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        for since, replacement in _REPLACEMENTS.get(original, ()) if self.is_enabled else ():
            if since <= self.max_opset and (result := replacement(*args, **kwargs)) is not NotImplemented:
                return result
        return NotImplemented

    def watch_layers(self, model: nnx.Module) -> None:
        """Flax's layers have no boundaries, so their calls are watched. This changes the model: pass a copy."""

        def watcher(cls: type, layer: nnx.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = self(cls, layer, *args) if len(args) == 1 and not kwargs else NotImplemented
            return call(*args, **kwargs) if result is NotImplemented else result

        for _, layer in list(nnx.iter_modules(model)):
            if type(layer) in _REPLACEMENTS:
                watch(layer, functools.partial(watcher, type(layer), layer))
