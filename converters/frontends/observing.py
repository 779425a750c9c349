"""What the captures of live PyTorch and Paddle modules share: leaving the source alone, and noticing what is lost."""

import collections
import contextlib
import copy
import functools
import inspect
import itertools
import operator
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from converters.common.caveats import Caveat, listed

CAPTURE_LOCK = threading.RLock()
"""A capture changes settings of the whole process, such as the warning filters. So captures take turns."""

Modules = Mapping[str, Any]
"""A live module and all below it, by their paths."""

CHANGES_ATTRIBUTE = "`forward` changes the Python attribute"
HOST_RANDOMNESS = "it draws random numbers from NumPy or `random`, which cannot be converted"
FIXED_DRAW = (
    "it draws random numbers from NumPy or `random` in eval mode, so the converted model may reuse the same numbers "
    "in every call. Draw them with the framework's own functions, or pass them in as an input."
)
GRADIENT_HOOKS = (
    "its gradient hooks cannot be converted. Apply them to the gradients in your training step, for example with an "
    "optax transformation."
)


_CONTAINERS = (list, dict, set)


class _Snapshot:
    """The modules' attributes, with a shallow copy of what their containers hold.

    A capture takes dozens of these, so each step goes through all modules at once.
    """

    def __init__(self, modules: Modules) -> None:
        self._tables: list[dict[str, Any]] = [module.__dict__ for module in modules.values()]
        self.attributes = list(map(dict, self._tables))
        containers = [value for table in self._tables for value in table.values() if isinstance(value, _CONTAINERS)]
        self._empty = list(itertools.filterfalse(None, containers))  # most are tables of hooks
        self._filled = {id(x): (x, x.copy() if type(x) is dict else copy.copy(x)) for x in filter(None, containers)}

    def has_same_items(self, value: Any) -> bool:
        if id(value) in self._filled:
            return _has_items(*self._filled[id(value)])
        return not (isinstance(value, _CONTAINERS) and value)

    def restore(self) -> None:
        for table, attributes in zip(self._tables, self.attributes, strict=True):
            table.update(attributes)
            if len(table) > len(attributes):
                for name in table.keys() - attributes.keys():
                    del table[name]
        for value in filter(None, self._empty):
            value.clear()
        for value, items in self._filled.values():
            if not _has_items(value, items):
                value.clear()
                value.extend(items) if isinstance(value, list) else value.update(items)


@contextlib.contextmanager
def preserved(modules: Modules) -> Iterator[None]:
    """Afterwards each module has the attributes that it had, which include its mode and its hooks."""
    before = _Snapshot(modules)
    try:
        yield
    finally:
        before.restore()


def _has_items(container: Any, items: Any) -> bool:
    """By identity, because `==` on tensors is no test."""
    if isinstance(container, dict):
        container, items = container.values(), items.values()
    return len(container) == len(items) and all(map(operator.is_, container, items))


def is_computed_weight(module: Any, name: str) -> bool:
    """Whether a hook computes it anew for each call, as those of spectral norm and weight norm do."""
    return any(name + suffix in module._parameters for suffix in ("_orig", "_g"))


@contextlib.contextmanager
def noting_python_state(
    modules: Modules, is_ignored: Callable[[Any, str], bool], caveats: list[Caveat]
) -> Iterator[None]:
    """Adds a caveat for each module whose plain attributes change meanwhile."""

    def version(value: Any) -> Any:
        return getattr(value, "_version", None) if hasattr(value, "shape") else None  # counts writes to a tensor

    def is_same(value: Any, old: Any) -> bool:
        if isinstance(value, int | float | str | np.generic) and isinstance(old, int | float | str | np.generic):
            return bool(value == old)
        return value is old and before.has_same_items(value)

    before = _Snapshot(modules)
    versions = {id(value): version(value) for attributes in before.attributes for value in attributes.values()}
    yield
    for (path, module), old in zip(modules.items(), before.attributes, strict=True):
        changed = [
            f"`{name}`"
            for name, value in vars(module).items()
            if not is_ignored(module, name)
            and not (is_same(value, old.get(name, ...)) and versions.get(id(value)) == version(value))
        ]
        if changed:
            text = (
                f"{CHANGES_ATTRIBUTE} {listed(changed)}, but each call of the converted model "
                "starts from its original value. If the results depend on it, make it a buffer or an input."
            )
            caveats.append(Caveat((path,), text))


_GENERATORS = random.Random | np.random.RandomState | np.random.Generator
_DEFAULT_RNG = np.random.default_rng
_PLAIN_TYPES = frozenset({collections.OrderedDict, dict, set, bool, int, float, str, type(None)})
"""Those of nearly all attributes, which need no closer look."""


@contextlib.contextmanager
def noting_host_draws(modules: Modules, note: Callable[[], None]) -> Iterator[None]:
    """Calls `note` for each draw of this thread from NumPy or `random`. The draws come from copies of the generators.

    It replaces the functions of the global generators, also where the modules' files have imported them by name, and
    the generators that the modules hold. Use it inside `preserved`.
    """
    thread, copy_of = threading.get_ident(), functools.cache(copy.deepcopy)

    def noted(function: Any, stand_in: Any) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return function(*args, **kwargs)
            if function.__name__ not in ("getstate", "setstate"):  # PyTorch's compiler keeps the state with these
                note()
            return stand_in(*args, **kwargs)

        return draw

    def new_generator(seed: Any = None) -> np.random.Generator:
        return noted(_DEFAULT_RNG, _DEFAULT_RNG)() if seed is None else _DEFAULT_RNG(seed)

    class Spy:
        def __init__(self, generator: Any) -> None:
            self._generator = generator

        def __getattr__(self, name: str) -> Any:
            note()
            return getattr(copy_of(self._generator), name)

    classes = set(map(type, modules.values()))
    files = {random, np.random, *(sys.modules.get(cls.__module__, random) for cls in classes)}
    with contextlib.ExitStack() as patches:
        for owner in (*files, *modules.values()):
            for name, value in [item for item in vars(owner).items() if type(item[1]) not in _PLAIN_TYPES]:
                generator = getattr(value, "__self__", None) if inspect.isroutine(value) else None
                replacement: Any = None
                if isinstance(generator, _GENERATORS) and not isinstance(generator, random.SystemRandom):
                    replacement = noted(value, getattr(copy_of(generator), value.__name__))
                elif value is _DEFAULT_RNG:
                    replacement = new_generator
                elif isinstance(value, _GENERATORS) and owner not in (random, np.random):
                    replacement = Spy(value)
                if replacement is not None:
                    patches.callback(vars(owner).__setitem__, name, value)
                    vars(owner)[name] = replacement
        yield
