"""From the JSON and the tensors that `encoder.py` writes back to a module."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.errors import ConversionError
from converters.model.interface import GraphModule
from converters.ops.dtypes import narrow
from converters.saving.constructors import CONSTRUCTORS
from converters.saving.migrations import version_1, version_2
from converters.saving.parts import Parts, put_together
from converters.saving.storable import FUNCTIONS, METADATA, RECORDS, SEQUENCES, STORED_FIELDS, VARIABLES

Json = Any

_PARTS = [field.name for field in dataclasses.fields(Parts)]


def check_keys(data: Json, known: Collection[str], what: str) -> None:
    if unknown := data.keys() - set(known):
        raise ConversionError(f"{what} has the unknown key {min(unknown)!r}")


class Decoder:
    """Makes only what the tables name. Nothing in the file is imported or called.

    Args:
      version: of the format.
      tensors: each is taken out as it is used, so that it is never held twice.
    """

    def __init__(self, version: int, tensors: dict[str, np.ndarray]) -> None:
        self._version, self._tensors = version, tensors
        self._objects: list[Any] = []
        self._migration = version_2.Migration() if version <= 2 else None
        self._records = RECORDS | version_2.RETIRED_RECORDS if self._migration else RECORDS

    def decode_objects(self, entries: list[Json]) -> Any:
        """Returns the last, which holds all others."""
        for entry in version_2.with_faster_layers(entries) if self._migration else entries:
            self._objects.append(self._variable(entry) if "variable" in entry else self._module(entry))
            if self._migration:
                self._migration.note(self._objects[-1])
        if self._migration and isinstance(self._objects[-1], GraphModule):
            self._migration.finish(self._objects[-1])
        return self._objects[-1]

    def _decode(self, data: Json) -> Any:
        if isinstance(data, list):
            return tuple(map(self._decode, data))
        if not isinstance(data, dict):
            return data
        match data["type"]:
            case "object":
                return self._objects[data["index"]]
            case "float":
                return float(data["text"])
            case "complex":
                return complex(data["text"])
            case "function":
                return FUNCTIONS[data["name"]]
            case "dict":
                return dict(self._decode(data["items"]))
            case "nnx.Dict":
                return nnx.Dict(dict(self._decode(data["items"])))
            case "bytes":
                return self._tensor(data).tobytes()
            case "key":
                return jax.random.wrap_key_data(jnp.array(self._tensor(data)), impl=data["impl"])
            case "array":
                return jnp.array(self._array(data))
            case "dtype":
                dtype = np.dtype(data["name"])
                return dtype if data["as_instance"] else getattr(jnp, dtype.name)
            case kind if kind in SEQUENCES:
                return SEQUENCES[kind](self._decode(data["items"]))
            case kind:
                names = {stored: name for (record, name), stored in STORED_FIELDS.items() if record == kind}
                fields = self._decode_values({names.get(key, key): item for key, item in data.items() if key != "type"})
                return self._records[kind](**fields)

    def _decode_values(self, data: Json) -> dict[str, Any]:
        return {name: self._decode(item) for name, item in data.items()}

    def _tensor(self, data: Json) -> np.ndarray:
        tensor = self._tensors.pop(data["tensor"])
        if self._version > 1 and list(tensor.shape) != data["shape"]:
            raise ConversionError(f"{data['tensor']!r} should have the shape {data['shape']}, but has {tensor.shape}")
        return tensor

    def _array(self, data: Json) -> np.ndarray:
        """Floats keep their dtype, since `load_model` decides whether float64 may be rounded."""
        tensor = self._tensor(data)
        return narrow(tensor, f"The tensor {data['tensor']!r}") if tensor.dtype.kind in "iu" else tensor

    def _variable(self, entry: Json) -> nnx.Variable:
        check_keys(entry, ("variable", "value", *METADATA), "a Variable")
        metadata = {key: self._decode(entry[key]) for key in METADATA if key in entry}
        value = entry["value"]
        is_array = isinstance(value, dict) and value["type"] == "array"
        # A Variable's array stays on the host, since `load_model` decides where it goes.
        return VARIABLES[entry["variable"]](self._array(value) if is_array else self._decode(value), **metadata)

    def _module(self, entry: Json) -> Any:
        name = entry["module"]
        constructor = CONSTRUCTORS[name]
        if self._version == 1:
            parts = version_1.migrate(name, constructor, self._decode_values(entry["attributes"]), entry["rounded"])
        else:
            check_keys(entry, ("module", *_PARTS), f"a {name}")
            parts = Parts(**{part: self._decode_values(entry[part]) for part in _PARTS})
        if self._migration:
            parts = self._migration.migrate(name, parts)
        if self._version > 1:
            check_keys(parts.arguments, constructor.names, f"a {name}")
            if missing := [argument for argument in constructor.names if argument not in parts.arguments]:
                raise ConversionError(f"it has no {missing[0]!r} for a {name}")
        if parts.arguments.get("num_layers", 0) > len(self._objects):  # the constructor would build them all
            raise ConversionError(f"a {name} claims more layers than the file holds")
        return put_together(parts, constructor)
