"""Unpickling that runs nothing: a few known names build data, and every other name builds a placeholder."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, ClassVar

import numpy as np

from converters.common.errors import ConversionError

MAX_DEPTH = 100
MAX_CONTAINERS = 1_000_000
_MAX_KEY_PARTS = 500

Globals = Mapping[str, Any]
"""What the names in a pickle stand for, by `module.name`. Callable values may be called with any arguments."""


class Placeholder:
    """Stands for an instance of an unknown class, or a call of an unknown function, and keeps what it was given."""

    origin: ClassVar[str] = ""
    arguments: tuple
    entries: dict
    elements: list
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Placeholder":
        self = super().__new__(cls)
        self.arguments, self.entries, self.elements, self.state = arguments, {}, [], None
        return self

    def __call__(self, *arguments: Any) -> "Placeholder":
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.elements.append(value)

    def extend(self, values: Iterable[Any]) -> None:
        self.elements.extend(values)

    def __str__(self) -> str:
        return f"{self.origin}({', '.join(str(a) for a in self.arguments if isinstance(a, str | int))})"

    @property
    def attributes(self) -> dict:
        parts = self.state if isinstance(self.state, tuple) else (self.state,)  # a pair if the class has slots
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


class _Dict(dict):
    def __setstate__(self, state: Any) -> None:
        """Drops a state dict's `_metadata`."""


class _Dtype(Placeholder):
    def resolve(self) -> np.dtype | None:
        """The dtype, if it is a plain number's. NumPy would read an object dtype's bytes as pointers."""
        dtype = np.dtype(str(self.arguments[0]))
        return dtype.newbyteorder(self.state[1]) if dtype.kind in "biufc" else None


class PickledArray(Placeholder):
    """A NumPy array. `value` stays None unless it holds plain numbers."""

    value: np.ndarray | None = None

    def __setstate__(self, state: tuple) -> None:
        *_, shape, dtype, is_fortran, data = state
        if isinstance(dtype, _Dtype) and (resolved := dtype.resolve()) is not None:
            array = np.empty(0)
            array.__setstate__((1, shape, resolved, is_fortran, data))  # checks the size, and takes `data` uncopied
            self.value = array.astype(resolved.newbyteorder("="), copy=False)


def _array_from_buffer(
    data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str, axes: tuple[int, ...] | None = None
) -> PickledArray:
    array = PickledArray()
    if (resolved := dtype.resolve()) is not None:
        flat = np.frombuffer(data, resolved).astype(resolved.newbyteorder("="), copy=False)
        array.value = flat.reshape(shape, order="F" if order == "F" else "C").transpose(axes or range(len(shape)))
    return array


def _reconstruct(cls: Any, base: Any, state: Any) -> Any:
    return state if isinstance(state, dict | list | tuple) else cls()


def _sequence(kind: type) -> Callable[..., Any]:
    return lambda items=(): kind(items if isinstance(items, list | tuple) else ())


_COMMON: Globals = {
    "collections.OrderedDict": _Dict,
    "copyreg._reconstructor": _reconstruct,
    "copyreg.__newobj__": lambda cls, *arguments: cls(*arguments),
    "builtins.tuple": _sequence(tuple),
    "builtins.list": _sequence(list),
    "builtins.set": _sequence(list),
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin-1"),  # how protocol 2 spells bytes
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
}

_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class _Sealed:
    """A function that a pickle can call. Handed the function itself, it could also set attributes on it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # A pickle may also make an object without calling its class, through this.
        vars(self)["__new__"] = lambda cls, *arguments: function(*arguments)

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __setstate__(self, state: Any) -> None:
        raise ConversionError("the pickle tries to alter a function")


def _checking_keys(opcode: bytes, keys: slice) -> Callable[[Any], None]:
    """Hashing a tuple has no guard: a deep one overflows the C stack, and one that shares its halves never ends."""
    load = pickle._Unpickler.dispatch[opcode[0]]

    def checked(unpickler: Any) -> None:
        for key in unpickler.stack[keys]:
            parts = [key]
            for part in parts:
                parts += part if isinstance(part, tuple) else ()
                if len(parts) > _MAX_KEY_PARTS:
                    raise ConversionError(f"a key in its pickle nests over {_MAX_KEY_PARTS} values")
        load(unpickler)

    return checked


_KEYS = {
    pickle.SETITEM: slice(-2, -1),
    **dict.fromkeys([pickle.SETITEMS, pickle.DICT], slice(0, None, 2)),
    **dict.fromkeys([pickle.ADDITEMS, pickle.FROZENSET], slice(None)),
}


class _Unpickler(pickle._Unpickler):
    """The one written in Python. In C the memo is an array, so one damaged index can make it fill 64 GB."""

    dispatch = pickle._Unpickler.dispatch | {opcode[0]: _checking_keys(opcode, keys) for opcode, keys in _KEYS.items()}

    def __init__(self, stream: IO[bytes], known: Globals, load_persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(stream, encoding="latin-1")  # Python 2 wrote an array's bytes as a string
        self._known = {**_COMMON, **known}
        self._load_persistent = load_persistent

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{_RENAMED.get(module, module).replace('numpy._core', 'numpy.core')}.{name}"
        if origin not in self._known:
            return type("Placeholder", (Placeholder,), {"origin": origin})
        known = self._known[origin]
        return _Sealed(known) if callable(known) else known

    def persistent_load(self, pid: Any) -> Any:
        if self._load_persistent is None:
            raise ConversionError("the pickle refers to data outside itself; it may be one part of a larger file")
        return self._load_persistent(pid)


def unpickle(
    stream: IO[bytes], known: Globals | None = None, load_persistent: Callable[[Any], Any] | None = None
) -> Any:
    try:
        return _Unpickler(stream, known or {}, load_persistent).load()
    except EOFError:
        raise ConversionError("its pickle has no end; it may have been cut short") from None


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values inside a container or a placeholder."""
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, list | tuple):
        return enumerate(node)
    if isinstance(node, Placeholder):
        return [*enumerate(node.elements or node.arguments), *node.attributes.items(), *node.entries.items()]
    return ()


def find_tensors(
    root: Any,
    as_tensor: Callable[[Any], np.ndarray | None],
    children: Callable[[Any], Iterable[tuple[Any, Any]]] = children,
) -> dict[str, np.ndarray]:
    """Every node under `root` that `as_tensor` accepts, by its dotted path."""
    ancestors: set[int] = set()
    barren: set[int] = set()
    visits = 0

    def walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray]]:
        nonlocal visits
        if (tensor := as_tensor(node)) is not None:
            yield ".".join(path), tensor
            return
        if id(node) in ancestors or id(node) in barren:
            return
        inner = [(key, value) for key, value in children(node) if not isinstance(value, int | float | str | None)]
        visits += len(inner)
        if not inner:
            barren.add(id(node))
        if len(path) > MAX_DEPTH or visits > MAX_CONTAINERS:
            raise ConversionError(f"it nests deeper than {MAX_DEPTH} levels or holds over {MAX_CONTAINERS:,} objects")
        ancestors.add(id(node))
        for key, value in inner:
            yield from walk(value, (*path, str(key)))
        ancestors.remove(id(node))

    tensors: dict[str, np.ndarray] = {}
    for name, tensor in walk(root, ()):
        if tensors.setdefault(name, tensor) is not tensor:
            raise ConversionError(f"two different tensors have the path {name!r}")
    return tensors
