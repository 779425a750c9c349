"""Going through nested containers, and through trees of modules."""

import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flax import nnx

from converters.common.ties import members_of

Path = tuple[str, ...]
"""The names of the attributes that lead from a module to something below it."""

_HAVE_MEMBERS = (list, tuple, nnx.Pytree, Mapping)
_SETTINGS = frozenset({bool, int, float, str, type(None), types.FunctionType})
"""Looking these up is much quicker than `isinstance` with an abstract class."""


def nested_map(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` inside lists, tuples and dicts. Unlike `jax.tree.map`, it keeps the order of keys."""
    if isinstance(value, dict):
        changed = {key: nested_map(change, item) for key, item in value.items()}
        return value._make(changed) if hasattr(value, "_make") else type(value)(changed)
    if isinstance(value, list | tuple):
        items = (nested_map(change, item) for item in value)
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return change(value)


def nested_items(value: Any, keys: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """The leaves of lists, tuples and dicts, each with the keys that lead to it."""
    if not isinstance(value, dict | list | tuple):
        yield keys, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from nested_items(item, (*keys, key))


def walk(node: Any, prefix: str = "", ancestors: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """`node` and all below it, each with its path and a final dot. What is shared comes once for each path."""
    yield prefix, node
    for name, member in _members(node):
        if type(member) in _SETTINGS or not isinstance(member, _HAVE_MEMBERS):  # most are a module's settings
            yield f"{prefix}{name}.", member
        elif not any(member is ancestor for ancestor in (*ancestors, node)):
            # `nnx.Sequential` keeps its layers in a list; the source's are its direct children.
            step = "" if isinstance(node, nnx.Sequential) and name == "layers" else f"{name}."
            yield from walk(member, prefix + step, (*ancestors, node))


def _members(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        yield from node.items()
    elif isinstance(node, list | tuple | nnx.List):
        yield from enumerate(node)
    elif isinstance(node, nnx.Pytree):
        yield from members_of(node).items()


def follow(module: Any, path: Path) -> Any:
    """What lies at `path`. It goes only through modules' own members, because a path may come from a file."""
    for name in path:
        is_of_the_class = hasattr(type(module), name) and name not in getattr(module, "__dict__", ())
        if not isinstance(module, nnx.Module) or is_of_the_class:
            raise AttributeError(name)
        module = module[int(name)] if isinstance(module, nnx.List) else getattr(module, name)
    return module


def follow_or_none(module: Any, path: Path) -> Any:
    """None if the user has removed or replaced something on the way."""
    try:
        return follow(module, path)
    except AttributeError:
        return None
