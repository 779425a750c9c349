"""Takes a module apart into what the file stores of it, and builds it again from that."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

from converters.common.errors import ConversionError
from converters.common.ties import members_of
from converters.int8.layers import InputRange, Rounded, make_rounded
from converters.model import interface
from converters.saving.constructors import Arguments, Constructor
from converters.saving.records import records_of, restore_record

MODE_FLAGS = ("deterministic", "use_running_average")
"""These are not stored, because a model always loads in eval mode."""


@dataclasses.dataclass(frozen=True)
class Parts:
    arguments: Arguments
    members: dict[str, Any]
    """The Variables and children that take the place of the constructor's. A Variable must have the same shape."""
    assigned: dict[str, Any]
    """What was added or changed after the module was built, such as a new attribute or a weight of another size."""
    records: dict[str, Any]
    """What it remembers of its source, and an int8 layer's `input_range`."""


def _attributes(module: Any) -> dict[str, Any]:
    hidden = {*interface.PRIVATE_NAMES, *MODE_FLAGS}
    return {
        name: value
        for name, value in members_of(module).items()
        if not (name in hidden or name.startswith("_pytree__"))
    }


def _holds_state(value: Any) -> bool:
    def is_state(leaf: Any) -> bool:
        return isinstance(leaf, nnx.Pytree | nnx.Variable | jax.Array | np.ndarray | jax.ShapeDtypeStruct)

    return any(map(is_state, jax.tree.leaves(value, is_leaf=is_state)))


def _fits(value: Any, built: Any) -> bool:
    if isinstance(value, nnx.Variable) and isinstance(built, nnx.Variable):
        return getattr(value.get_value(), "shape", None) == built.shape
    return True


def take_apart(module: Any, constructor: Constructor) -> Parts:
    arguments = constructor.arguments_of(module)
    as_built, attributes = _attributes(constructor.abstract(arguments)), _attributes(module)
    records = records_of(module)
    if isinstance(module, Rounded):
        records["input_range"] = attributes.pop("input_range")

    members: dict[str, Any] = {}
    assigned: dict[str, Any] = {}
    for name, value in attributes.items():
        if name not in as_built:
            assigned[name] = value
        elif _holds_state(as_built[name]):
            (members if _fits(value, as_built[name]) else assigned)[name] = value
        elif _holds_state(value) or value != as_built[name]:
            assigned[name] = value
    return Parts(arguments, members, assigned, records)


def put_together(parts: Parts, constructor: Constructor) -> Any:
    kind = constructor.cls.__name__
    try:
        module = constructor.abstract(parts.arguments)
    except Exception as error:  # the file may be sound, and Flax may have changed
        raise ConversionError(f"fusedops failed to build its {kind} ({type(error).__name__}: {error})") from error
    as_built = _attributes(module)
    expected = {name for name, value in as_built.items() if _holds_state(value)}

    if unknown := parts.members.keys() - expected:
        raise ConversionError(f"it gives a {kind} the unknown member {min(unknown)!r}")
    if missing := expected - parts.members.keys() - parts.assigned.keys():
        raise ConversionError(f"it has no {min(missing)!r} for a {kind}")
    for name, value in parts.members.items():
        if not _fits(value, as_built[name]):
            raise ConversionError(
                f"a {kind} needs a {name!r} of shape {as_built[name].shape}, but it has {value.shape}"
            )
    for name, value in (parts.members | parts.assigned).items():
        _assign(module, name, value)
    for name, record in parts.records.items():
        _restore_record(module, name, record)
    return module


def _assign(module: Any, name: str, value: Any) -> None:
    is_of_the_class = hasattr(type(module), name) and name not in vars(module)
    if is_of_the_class or name in interface.PRIVATE_NAMES or name.startswith("_pytree__"):
        raise ConversionError(f"it would overwrite {name!r} of a {type(module).__name__}")
    if _holds_state(value):
        value = nnx.data(value)
    elif value is not None or name in interface.member_names(module):  # a layer's absent bias stays as it was built
        value = nnx.static(value)
    nnx.Pytree.__setattr__(module, name, value)  # a `Model` would warn of each layer that its graphs do not call


def _restore_record(module: Any, name: str, record: Any) -> None:
    if name == "input_range" and isinstance(record, InputRange | None):
        make_rounded(module, record)
    else:
        restore_record(module, name, record)
