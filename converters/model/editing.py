"""What happens when a user assigns to a converted module, or changes a list of layers. An edit works, or it raises."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from flax import nnx

from converters.common.errors import InputError, printable
from converters.common.ties import Borrower, members_of
from converters.common.trees import walk
from converters.graph.stacks import Item
from converters.layers.containers import channel_axis_of
from converters.layers.qwix_weights import is_boxed
from converters.layouts.namings import namings_of, set_namings
from converters.model.interface import (
    GraphModule,
    attributes_of,
    back_end_of,
    is_port_of,
    kind_of,
    member_names,
    set_back_end,
    set_member_names,
    set_stack,
    set_unused_tensors,
    stack_of,
    stored_graphs,
    unused_tensors_of,
    used_names,
)

_CONVERT_AGAIN = "Change it in the source and convert that again, or replace this module by one of your own."


class Placed(NamedTuple):
    """A layer of a list, with the axis that is moved to the end for it."""

    layer: Any
    channel_axis: int | None


def children_of(module: GraphModule) -> list[str]:
    """The names of its submodules, and of the functions that have replaced some."""
    members = vars(module)
    return [name for name in member_names(module) if name in members and not _is_tensor(members[name])]


def _is_tensor(member: Any) -> bool:
    return isinstance(member, nnx.Variable) or is_boxed(member)


def assign(module: GraphModule, name: str, value: Any) -> None:
    if name.startswith("_") and name not in member_names(module):
        nnx.Pytree.__setattr__(module, name, value)
    elif name in member_names(module):
        _replace_member(module, name, value)
    else:
        _check_attribute(module, name, value)
        if name not in dict(getattr(attributes_of(module), "values", ())):
            nnx.Pytree.__setattr__(module, name, value)


def _check_attribute(module: GraphModule, name: str, value: Any) -> None:
    attributes = attributes_of(module)
    values, others = (dict(attributes.values), attributes.others) if attributes else ({}, ())
    if name == "training":
        raise InputError("Setting `training` has no effect on a Flax module. Call `train()` or `eval()`.")
    if name in others or (name in values and not (type(value) is type(values[name]) and value == values[name])):
        has_dropout = "drop" in name and any(isinstance(child, nnx.Dropout) for child in vars(module).values())
        advice = "To change dropout, set the `rate` of its `nnx.Dropout` layers." if has_dropout else _CONVERT_AGAIN
        message = f"This {kind_of(module)} was converted with its `{name}` as it was then, which cannot be changed."
        raise InputError(printable(f"{message} {advice}"))
    if isinstance(value, nnx.Module) and name not in vars(module):
        if stack_of(module) is not None:
            raise InputError("Add a layer to a list with `append` or `insert`.")
        called = [child for child in children_of(module) if child in used_names(module)]
        message = f"The model's code never calls {name!r}, so this module will have no effect. It calls {called}."
        warnings.warn(printable(message), stacklevel=4)


def _replace_member(module: GraphModule, name: str, value: Any) -> None:
    old = members_of(module).get(name)
    if value is old:
        return
    if _is_tensor(old):
        if not _is_tensor(value):
            raise InputError(printable(f"`{name}` is a Variable. Set its value with `module.{name}[...] = array`."))
    elif name not in used_names(module):
        raise InputError(printable(f"The model's code never uses `{name}`, so replacing it would have no effect."))
    elif isinstance(old, GraphModule) and not stored_graphs(old):
        value = _in_place_of_container(old, name, value)
    elif isinstance(old, GraphModule) and stack_of(old) is not None and isinstance(value, list | tuple | nnx.List):
        value = _filled_like(old, value)
    elif isinstance(old, GraphModule):
        _hand_over(old, value)

    if (items := stack_of(module)) is not None:
        placed = (item._replace(channel_axis=_axis_for(value, item.channel_axis)) for item in items)
        set_stack(module, tuple(new if new.name == name else item for item, new in zip(items, placed, strict=True)))
    _store(module, name, value)


def _hand_over(old: GraphModule, new: Any) -> None:
    """A port of a module has its paths, and so takes over what an export needs to know about the source's tensors."""
    if not is_port_of(new, kind_of(old)):
        return
    modules = {prefix: node for prefix, node in walk(new) if isinstance(node, nnx.Module)}
    for prefix, node in walk(old):
        if (heir := modules.get(prefix)) is None or heir is node:
            continue
        if isinstance(heir, Borrower) and (name := vars(node).get("_borrows")) in vars(heir):  # it stays tied
            delattr(heir, name)
            heir._borrows = name  # type: ignore[attr-defined]
        if namings_of(node) and not namings_of(heir):
            set_namings(heir, namings_of(node))
        if unused_tensors_of(node) and not unused_tensors_of(heir):
            set_unused_tensors(heir, unused_tensors_of(node))


def _store(module: GraphModule, name: str, value: Any) -> None:
    is_data = isinstance(value, nnx.Pytree) or _is_tensor(value)
    nnx.Pytree.__setattr__(module, name, nnx.data(value) if is_data else nnx.static(value))


def _in_place_of_container(old: GraphModule, name: str, value: Any) -> Any:
    """`old` has no code. Its parent calls what it holds."""
    is_sequence = isinstance(value, list | tuple | nnx.List) or (
        isinstance(value, GraphModule) and not stored_graphs(value)
    )
    if not is_sequence or not all(child.isdecimal() for child in children_of(old)):
        return value
    if stack_of(old) is not None:
        return value if stack_of(value) is not None else _filled_like(old, list(value))
    if len(value) != len(children_of(old)):
        raise _not_a_loop(f"`{name}`")
    new = _empty_like(old, children_of(old))
    for child, layer in zip(children_of(old), value, strict=True):
        _store(new, child, layer)
    return new


def _axis_for(layer: Any, otherwise: int | None) -> int | None:
    """A convolution or a normalisation layer takes its channels last, and a converted module never does."""
    return channel_axis_of(layer) or (None if isinstance(layer, GraphModule) else otherwise)


def _not_a_loop(what: str) -> InputError:
    return InputError(
        printable(f"The length of {what} cannot be changed, because the model's code does not run each of its layers ")
        + f"in the same way, one after another. You can still replace each layer. {_CONVERT_AGAIN}"
    )


def layers_of(module: GraphModule) -> list[Placed]:
    """Those of a list that may be changed. `refill` takes them back."""
    if (items := stack_of(module)) is None:
        raise _not_a_loop(f"this {kind_of(module)}")
    return [Placed(vars(module)[item.name], item.channel_axis) for item in items]


def placed(layer: Any, module: GraphModule) -> Placed:
    """For a layer that is new to the list, or that changes its position there."""
    if not callable(layer):
        raise InputError(f"A list of layers holds modules and functions, but got a {type(layer).__name__}.")
    known = (axis for other, axis in layers_of(module) if other is layer)
    return Placed(layer, _axis_for(layer, next(known, None)))


def refill(module: GraphModule, layers: Sequence[Placed], names: Sequence[str] = ()) -> None:
    """Makes these the layers of a list. They are numbered afresh, as in PyTorch, unless `names` are given."""
    for name in member_names(module):
        if name in vars(module):
            nnx.Pytree.__delattr__(module, name)
    names = names or [str(index) for index in range(len(layers))]
    for name, (layer, _) in zip(names, layers, strict=True):
        _store(module, name, layer)
    set_stack(module, tuple(Item(name, axis) for name, (_, axis) in zip(names, layers, strict=True)))


def sliced(module: GraphModule, part: slice) -> Any:
    """A list that shares these layers. If the source runs them in another way than by a loop, it is a Python list."""
    names = children_of(module)[part]
    if stack_of(module) is None:
        return [getattr(module, name) for name in names]
    new = _empty_like(module, ())
    # As in PyTorch, a slice of a `Sequential` keeps its layers' names.
    refill(new, layers_of(module)[part], names if stored_graphs(module) else ())
    return new


def _filled_like(old: GraphModule, layers: Sequence[Any]) -> GraphModule:
    new = _empty_like(old, ())
    refill(new, [placed(layer, old) for layer in layers])
    return new


def _empty_like(module: GraphModule, names: Sequence[str]) -> GraphModule:
    new = type(module)(kind_of(module), {}, stored_graphs(module), used=used_names(module), rngs=module.rngs)
    for name in ("deterministic", "use_running_average", "dtype", "precision"):
        setattr(new, name, getattr(module, name))
    set_back_end(new, back_end_of(module))
    set_member_names(new, tuple(names))
    return new
