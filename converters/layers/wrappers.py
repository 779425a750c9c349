"""The one way to change what a layer does, while it keeps its identity, its paths and its `isinstance`.

A wrapper is a mixin. Its `__call__` does its own work around `super().__call__`, which runs the wrappers that were
there before it, and then the layer. To run those with other weights, it calls them on a `stand_in`. Adapters, int8 and
watchers are all wrappers, so they compose in the order in which they were added.
"""

import copyreg
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from flax import nnx
from flax.nnx.module import ModuleMeta
from jaxtyping import Array

from converters.common.ties import members_of
from converters.layers.qwix_weights import value_of, with_qwix_adapter


class Wrapper(nnx.Module):
    name_prefix: ClassVar[str] = ""
    """What a printed model shows before the name of the layer's class."""
    inner_class: ClassVar[type]
    """The layer's class before it got its outermost wrapper."""

    def effective_weight(self, variable: nnx.Variable) -> Array:
        """What code that reads one of the layer's weights, without calling the layer, should get."""
        return value_of(variable)


def weight_of(layer: Any) -> Array:
    """The `kernel`, `embedding` or `weight` that a layer computes with, which includes its LoRA adapter."""
    name = next(name for name in ("kernel", "embedding", "weight") if hasattr(layer, name))
    return effective_weight(layer, name)


def effective_weight(layer: Any, name: str) -> Array:
    variable = getattr(layer, name)
    weight = layer.effective_weight(variable) if isinstance(layer, Wrapper) else value_of(variable)
    return with_qwix_adapter(layer, name, weight)


class _MadeOnDemand(ModuleMeta):
    """Pickle would look for such a class by its name, so it is told to make the class again."""


@functools.cache
def wrapped_class(wrapper: Any, cls: type) -> Any:
    def call(self: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper.__call__(self, *args, **kwargs)

    # `nnx.capture` sees only the methods that a module's own class defines.
    members = {"__call__": call, "inner_class": cls, "__module__": wrapper.__module__}
    metaclass = _MadeOnDemand if issubclass(_MadeOnDemand, type(cls)) else type(cls)
    return metaclass(wrapper.name_prefix + cls.__name__, (wrapper, cls), members)


copyreg.pickle(_MadeOnDemand, lambda cls: (wrapped_class, cls.__bases__))


def add_wrapper(layer: nnx.Module, wrapper: type[Wrapper]) -> None:
    """In place, so that whatever shares the layer gets the wrapper too."""
    change_class(layer, wrapped_class(wrapper, type(layer)))


def remove_wrapper(layer: Wrapper) -> None:
    """The outermost one."""
    change_class(layer, layer.inner_class)


def change_class(module: nnx.Module, cls: type) -> None:
    """Python looks for `__call__` on the class, never on the object."""
    object.__setattr__(module, "__class__", cls)


def stand_in(node: Any, weights: Mapping[int, nnx.Variable]) -> Any:
    """A copy of a layer for one call, in which `weights` replace the Variables with those ids.

    It shares every other Variable with the layer, so its random stream advances the real one.
    """
    if isinstance(node, nnx.List):
        return [stand_in(item, weights) for item in node]
    if not isinstance(node, nnx.Module):
        return weights.get(id(node), node)
    copy = object.__new__(type(node))
    vars(copy).update({name: stand_in(member, weights) for name, member in members_of(node).items()})
    if "__captures__" in vars(copy):  # `nnx.capture` should record the wrapper's result, and not its steps
        vars(copy)["__captures__"] = nnx.clone(vars(copy)["__captures__"])
    return copy
