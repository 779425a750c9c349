"""Makes a model's own tests of symbolic sizes show, as JAX's only do for `<` and `>`.

Where JAX cannot tell whether two sizes are equal, it answers False, and it takes every size for true. So
`if length == 1` and `if length % 2` would put one side of the branch into a file unnoticed. JAX has no hook for this,
so its class of sizes is patched. The patch acts only inside `watching_comparisons`, and not on the libraries' own code.
"""

import contextlib
import contextvars
import dataclasses
import functools
import numbers
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax

from converters.common.errors import ConversionError
from converters.model.runtime.control import symbolic

_LIBRARIES = frozenset({"jax", "jaxlib", "jaxtyping", "flax", "numpy", "fusedops", "converters"})


@dataclasses.dataclass
class Comparisons:
    were_made: bool = False
    """Whether the model has compared a symbolic size. JAX's answer takes for granted that no size is zero."""


_CURRENT = contextvars.ContextVar[Comparisons | None]("comparisons", default=None)


@contextlib.contextmanager
def watching_comparisons() -> Iterator[Comparisons]:
    """Inside, a test that the sizes do not decide raises JAX's `InconclusiveDimensionOperation`."""
    _patch_sizes()
    token = _CURRENT.set(comparisons := Comparisons())
    try:
        yield comparisons
    finally:
        _CURRENT.reset(token)


def _is_watched(caller: FrameType) -> bool:
    """Whether the model is the caller. `symbolic` compares sizes on behalf of a converted one."""
    if (comparisons := _CURRENT.get()) is None:
        return False
    module = caller.f_globals.get("__name__", "")
    package = module.partition(".")[0]
    if module != symbolic.__name__ and (package in _LIBRARIES or package in sys.stdlib_module_names):
        return False
    comparisons.were_made = True
    return True


@functools.cache
def _patch_sizes() -> None:
    cls: Any = type(jax.export.symbolic_shape("size")[0])
    surely_equal, at_least, at_most = cls.__eq__, cls.__ge__, cls.__le__

    def equal(size: Any, other: Any) -> bool:
        if surely_equal(size, other) is True:
            return True
        if isinstance(other, numbers.Real) and float(other).is_integer():
            other = round(other)
        elif not (isinstance(other, cls) and other.scope is size.scope):
            return False
        # One side that surely fails is enough.
        undecided = False
        for compare in (at_least, at_most):
            try:
                if not compare(size, other):
                    return False
            except jax.errors.InconclusiveDimensionOperation:
                undecided = True
        if undecided:
            message = f"Symbolic dimension comparison '{size}' == '{other}' is inconclusive."
            raise jax.errors.InconclusiveDimensionOperation(message)
        return True

    def patch(name: str, usual: Callable[..., Any], watched: Callable[..., Any]) -> None:
        setattr(cls, name, lambda *args: (watched if _is_watched(sys._getframe(1)) else usual)(*args))

    patch("__eq__", surely_equal, equal)
    patch("__ne__", cls.__ne__, lambda size, other: not equal(size, other))
    patch("__bool__", getattr(cls, "__bool__", lambda size: True), lambda size: not equal(size, 0))
    for name in ("__lt__", "__le__", "__gt__", "__ge__"):
        patch(name, getattr(cls, name), getattr(cls, name))
    _check_patch()


def _check_patch() -> None:
    (size,) = jax.export.symbolic_shape("size")
    token = _CURRENT.set(Comparisons())
    try:
        symbolic.are_equal(size, 1)
    except jax.errors.InconclusiveDimensionOperation:
        return
    finally:
        _CURRENT.reset(token)
    raise ConversionError(f"With jax {jax.__version__}, branches on sizes cannot be seen. Pass `dynamic=False`.")
