"""What scripted code does to Python numbers, strings, lists and dicts. One name often serves tensors too."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax

from converters.common.errors import ConversionError, InputError, printable
from converters.ops.guards import GUARDS

MAX_LENGTH = 1_000_000
"""Of a list or a string that a model builds, and of an integer in bits."""


class _Undefined:
    def __repr__(self) -> str:
        return "undefined"


UNDEFINED = _Undefined()
"""A variable that no branch or turn has assigned yet. The source's code never reads it."""


def _check_length(length: float) -> None:
    if length > MAX_LENGTH:
        raise ConversionError(f"it builds a list, a string or a number longer than {MAX_LENGTH:,}")


def _length(value: Any) -> int:
    return value.bit_length() if isinstance(value, int) else len(value) if isinstance(value, Sequence) else 0


def _add(a: Any, b: Any, alpha: float = 1) -> Any:
    _check_length(_length(a) + _length(b))
    return a + (b if alpha == 1 else alpha * b)


def _multiply(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(b, Sequence) else (a, b)
    _check_length(len(a) * b if isinstance(a, Sequence) else _length(a) + _length(b))
    return a * b


def _divide(a: float, b: float, rounding_mode: str | None = None, truncates_integers: bool = False) -> float:
    """`truncates_integers` holds only for tensors."""
    if rounding_mode is None:
        return a / b
    return a // b if rounding_mode == "floor" or (a < 0) == (b < 0) else -(-a // b)


def _extend(items: list, more: list) -> list:
    items[:] = _add(items, list(more))
    return items


def _array_write(items: list, index: int, item: Any) -> None:
    """Paddle's tensor arrays grow as they are written to."""
    _check_length(index)
    items.extend([UNDEFINED] * (index + 1 - len(items)))
    items[index] = item


def _format(template: str, *values: Any) -> str:
    """TorchScript knows only `{}`. Python's own `format` would let a file reach attributes."""
    pieces = template.split("{}", len(values))
    text = "".join(piece + str(value) for piece, value in zip(pieces, (*values, ""), strict=False))
    _check_length(len(text))
    return text


def _raise(message: str, kind: str | None = None) -> NoReturn:
    raise InputError(f"The model's own code refuses this input: {printable(str(message))}")


def _unsupported(what: str) -> None:
    raise ConversionError(f"{printable(what)} is not supported")


def _field(record: Any, name: str) -> Any:
    return record[name] if isinstance(record, dict) else record[record._fields.index(name)]


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Output", fields, rename=True)


@dataclasses.dataclass(frozen=True)
class _Declared:
    """Two outputs with the same values have the same structure, whichever other fields they declare."""

    names: tuple[str, ...] = dataclasses.field(compare=False)


@jax.tree_util.register_pytree_node_class
class Fields(dict):
    """Stands for an output class of the source, such as those of Transformers. Read it by name or by position."""

    _declared: tuple[str, ...] = ()

    def __init__(self, pairs: Any = (), declared: Sequence[str] = ()) -> None:
        """`declared` are all the fields of the source's class. Those without a value are None."""
        super().__init__(pairs)
        self._declared = tuple(declared)

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in self._declared:
            raise AttributeError(name)
        return self.get(name)

    def _make(self, pairs: Any) -> "Fields":
        return type(self)(pairs, self._declared)

    def updated(self, values: Mapping[str, Any]) -> "Fields":
        """With these values, in the order of the source's fields. None removes a field."""
        merged = {**self, **values}
        names = dict.fromkeys([*self._declared, *merged])
        return self._make((name, merged[name]) for name in names if merged.get(name) is not None)

    def to_tuple(self) -> tuple:
        return tuple(self.values())

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return tuple(self.values())[key]

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return tuple(self.values()), (tuple(self), _Declared(self._declared))

    @classmethod
    def tree_unflatten(cls, names: tuple, values: tuple) -> "Fields":
        keys, declared = names
        return cls(zip(keys, values, strict=True), declared.names)


@jax.tree_util.register_pytree_node_class
class Gaussian(Fields):
    """Stands for the normal distribution that a VAE's `encode` returns. It has that one's tensors as attributes."""

    def sample(self, key: jax.Array) -> jax.Array:
        """Gradients reach the mean and the standard deviation."""
        return self["mean"] + self["std"] * jax.random.normal(key, self["mean"].shape, self["mean"].dtype)

    def mode(self) -> jax.Array:
        return self["mean"]

    def kl(self) -> jax.Array:
        """The divergence from the standard normal distribution, summed over the same axes as in the source."""
        return self["kl"]


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": _multiply,
    "div": _divide,
    "floor_divide": operator.floordiv,
    "remainder": lambda a, b: _format(a.replace("%s", "{}").replace("%d", "{}"), b) if isinstance(a, str) else a % b,
    "neg": operator.neg,
}

_MUTATORS: dict[str, Callable[..., Any]] = {
    "append": lambda items, item: items.append(item) or items,
    "add_": _extend,
    "extend": _extend,
    "insert": list.insert,
    "pop": lambda container, *key: container.pop(*key),
    "clear": lambda container: container.clear(),
    "reverse": list.reverse,
    "update": dict.update,
    "_set_item": lambda container, key, value: operator.setitem(container, key, value) or container,
    "array_write": _array_write,
    "delete": operator.delitem,
}

WRITES = frozenset({*_MUTATORS, *GUARDS, "raise", "unsupported", "_assert"})
"""Operators that must run even if nothing reads their result."""

MUTATORS = frozenset(_MUTATORS)

PYTHON: dict[str, Callable[..., Any]] = {
    **ARITHMETIC,
    **_MUTATORS,
    **GUARDS,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "getitem", "floordiv")},
    **{f"__{name}__": getattr(operator, f"__{name}__") for name in ("and", "or", "xor", "not", "contains")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "exp", "log", "sin", "cos", "pow")},
    **{call.__name__: call for call in (int, float, bool, str, len, list, abs, min, max, sum, any, all, sorted)},
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "__derive_index": lambda index, start, step: start + index * step,
    "round": lambda number: float(round(number)),
    "undefined": lambda: UNDEFINED,
    "identity": lambda value: value,
    "copy": lambda container: container.copy(),
    "index": lambda items, item: items.index(item),
    "slice": lambda items, start=None, end=None, step=1: items[start:end:step],
    "list_with_default": lambda sizes, defaults: list(sizes),
    "dict": lambda pairs=(): dict(pairs),
    "keys": lambda table: list(table),
    "values": lambda table: list(table.values()),
    "items": lambda table: list(table.items()),
    "get": dict.get,
    "field": _field,
    "fields": Fields,
    "gaussian": Gaussian,
    "named_tuple": lambda name, fields, values: _named_tuple(name, tuple(fields))(*values),
    "format": _format,
    "device": lambda name, index=None: "cpu",
    "type": lambda device: "cpu",
    "is_autocast_enabled": lambda *device: False,
    "raise": _raise,
    "unsupported": _unsupported,
    "_assert": lambda holds, message="": holds or _raise(message),
}
