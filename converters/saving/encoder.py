"""A module as JSON and a dict of tensors.

A tuple is a JSON array, and anything else that JSON lacks is an object with a "type". Modules and Variables lie in one
list, children first, and are referred to by their index, which keeps what is shared shared.
"""

import dataclasses
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.errors import ConversionError, printable
from converters.common.lazy import LazyArray
from converters.common.processes import gathered_later
from converters.formats import safetensors_file
from converters.graph.provenance import Pretrained
from converters.int8.layers import Rounded
from converters.saving.constructors import CONSTRUCTORS
from converters.saving.parts import take_apart
from converters.saving.storable import FUNCTIONS, METADATA, MODULES, RECORDS, SEQUENCES, STORED_FIELDS, VARIABLES
from fusedops import Conv, Linear

Json = Any

_NAMES = {
    id(thing): name for table in (MODULES, VARIABLES, RECORDS, FUNCTIONS, SEQUENCES) for name, thing in table.items()
}

_STORED_AS: dict[type, type] = {Linear: nnx.Linear, Conv: nnx.Conv}
"""These differ from Flax's only in the default of an argument."""


class Encoder:
    def __init__(self) -> None:
        self.objects: list[Json] = []
        self.tensors: dict[str, LazyArray] = {}
        self._indices: dict[int, int | None] = {}

    def encode(self, value: Any, path: str = "") -> Json:
        kind = _NAMES.get(id(type(value)), "")
        match value:
            case np.generic():
                return self.encode(value.item(), path)
            case None | int() | str():
                return value
            case float() if math.isfinite(value):
                return value
            case float() | complex():
                return {"type": type(value).__name__, "text": repr(value)}
            case _ if id(value) in _NAMES and _NAMES[id(value)] in FUNCTIONS:
                return {"type": "function", "name": _NAMES[id(value)]}
            case Pretrained() if os.path.isabs(value.name):  # people share these folders
                return self.encode(value._replace(name=""), path)
            case _ if kind in RECORDS:
                names = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value) if f.compare]
                fields = {STORED_FIELDS.get((kind, name), name): getattr(value, name) for name in names}
                return {"type": kind, **{name: self.encode(field, path) for name, field in fields.items()}}
            case _ if kind in SEQUENCES or type(value) is tuple:
                ordered = sorted(value) if kind == "set" else value
                items = [self.encode(item, f"{path}.{index}") for index, item in enumerate(ordered)]
                return {"type": kind, "items": items} if kind else items
            case nnx.Dict():
                return {"type": "nnx.Dict", "items": self._items(value, path)}
            case dict():
                return {"type": "dict", "items": self._items(value, path)}
            case bytes():
                return {"type": "bytes", **self._tensor(np.frombuffer(value, np.uint8), path)}
            case jax.Array() if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
                data = self._tensor(jax.random.key_data(value), path)
                return {"type": "key", **data, "impl": str(jax.random.key_impl(value))}
            case jax.Array() | np.ndarray():
                return {"type": "array", **self._tensor(value, path)}
            case np.dtype() | type() if value is float or isinstance(value, np.dtype) or hasattr(value, "dtype"):
                return {"type": "dtype", "name": np.dtype(value).name, "as_instance": isinstance(value, np.dtype)}
            case _ if kind in VARIABLES or kind in MODULES or isinstance(value, (Rounded, *_STORED_AS)):
                return {"type": "object", "index": self._object(value, path)}
        raise _refusal(value, path)

    def _items(self, mapping: Any, path: str) -> Json:
        return [[self.encode(key, path), self.encode(item, f"{path}.{key}")] for key, item in mapping.items()]

    def _tensor(self, array: Any, path: str) -> Json:
        name = path.lstrip(".")
        while name in self.tensors or name == "__metadata__":
            name = f"{name}#{len(self.tensors)}"
        tensor = gathered_later(array)
        if tensor.dtype not in map(np.dtype, safetensors_file.DTYPES.values()):
            raise _refusal(array, path, f"{tensor.dtype} ")
        self.tensors[name] = tensor
        return {"tensor": name, "shape": list(tensor.shape)}

    def _object(self, value: Any, path: str) -> int:
        if id(value) not in self._indices:
            self._indices[id(value)] = None
            self.objects.append((self._variable if isinstance(value, nnx.Variable) else self._module)(value, path))
            self._indices[id(value)] = len(self.objects) - 1
        if (index := self._indices[id(value)]) is None:
            raise _refusal(value, path, "module that holds itself, a ")
        return index

    def _variable(self, variable: nnx.Variable, path: str) -> Json:
        metadata = {key: self.encode(item, path) for key, item in variable.get_metadata().items() if key in METADATA}
        return {"variable": _NAMES[id(type(variable))], "value": self.encode(variable.get_value(), path), **metadata}

    def _module(self, module: Any, path: str) -> Json:
        cls = module.float_class if isinstance(module, Rounded) else type(module)
        cls = _STORED_AS.get(cls, cls)
        if id(cls) not in _NAMES:
            raise _refusal(module, path)
        name = _NAMES[id(cls)]
        try:
            parts = take_apart(module, CONSTRUCTORS[name])
        except (AttributeError, TypeError, ValueError) as error:
            raise ConversionError(
                printable(f"`model{path}` is a {name} that cannot be built again: {error}. Nothing was written.")
            ) from error
        entry: Json = {"module": name}
        for part, values in vars(parts).items():
            entry[part] = {key: self.encode(value, f"{path}.{key}") for key, value in values.items()}
        return entry


def _refusal(value: Any, path: str, detail: str = "") -> ConversionError:
    what = f"function {value.__name__}" if callable(value) and hasattr(value, "__name__") else type(value).__name__
    return ConversionError(
        printable(
            f"`model{path}` is a {detail}{what}, which `save_model` cannot store. Nothing was written. Keep the code "
            "that builds this model, and save `nnx.state(model)` with Orbax."
        )
    )
