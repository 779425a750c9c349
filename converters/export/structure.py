"""Tells where a model from transformers no longer runs the code that its config builds.

At conversion each module gets a *role*: a text that is equal for two modules only if they compute the same from the
same weights. Saving compares today's roles with those.
"""

import dataclasses
import hashlib
from typing import Any

from flax import nnx

from converters.adapters.loose import LooseAdapter
from converters.adapters.uses import is_linear_layer
from converters.common.checksums import checksum
from converters.common.trees import walk
from converters.graph.provenance import Attributes
from converters.graph.variables import origin_of
from converters.layers import Identity, TiedLinear
from converters.model.interface import (
    GraphModule,
    attributes_of,
    is_port_of,
    kind_of,
    set_source_attributes,
    stack_of,
    stored_graphs,
    unused_tensors_of,
)
from fusedops.batchnorm import Normalization

Roles = dict[str, str]
"""By path. As in `walk`, each path but the first ends with a dot."""

_STACK, _NOTHING, _LINEAR, _BATCH_NORM, _FOLDED = "stack", "nothing", "Linear", "BatchNorm", "folded"
_OWN_PACKAGES = ("flax.", "fusedops.", "converters.")
_SETTINGS = """
    epsilon num_groups reduction_axes feature_axes strides padding kernel_dilation input_dilation feature_group_count
    margins mode transpose_kernel num_heads add_zero_attn batch_first
"""
"""The attributes of a layer that change its result in eval mode, and that the shapes of its weights do not show."""


def stamp_code(model: nnx.Module) -> None:
    """Gives each module a digest of its graphs. It stays when they are later rewritten, as for another dtype."""
    for _, module in nnx.iter_modules(model):
        if isinstance(module, GraphModule) and (graphs := stored_graphs(module)):
            digest = hashlib.sha256(repr(graphs).encode()).hexdigest()[:16]
            set_source_attributes(module, (attributes_of(module) or Attributes())._replace(code=digest))


def roles_of(model: nnx.Module) -> Roles:
    return {path: role for path, node in walk(model) if (role := _role(node))}


def _role(node: Any) -> str:
    if isinstance(node, nnx.Variable):  # transformers computes a constant again, so its values are part of the code
        origin = origin_of(node)
        return f"constant {checksum(node.get_value())}" if origin and origin.is_constant else ""
    if not isinstance(node, nnx.Module) or isinstance(node, LooseAdapter):
        return ""
    if callable(node) and not (type(node).__call__.__module__ or "").startswith(_OWN_PACKAGES):
        return type(node).__qualname__ + " of the user"
    if is_linear_layer(node) or isinstance(node, TiedLinear):
        return _LINEAR
    if isinstance(node, Identity) and unused_tensors_of(node):
        return _FOLDED
    if isinstance(node, nnx.Dropout | Identity):
        return _NOTHING
    return _role_of_code(node) if isinstance(node, GraphModule) else _role_of_layer(node)


def _role_of_code(module: GraphModule) -> str:
    if stack_of(module) is not None:
        return _STACK
    if kind_of(module).endswith(("Dropout", "Identity")):
        return _NOTHING
    return f"{kind_of(module)} {(attributes_of(module) or Attributes()).code}"


def _role_of_layer(layer: nnx.Module) -> str:
    stock = (cls.__name__ for cls in type(layer).__mro__ if cls.__module__.startswith(("flax.nnx.nn.", "fusedops.")))
    family = _BATCH_NORM if isinstance(layer, Normalization | nnx.BatchNorm) else next(stock, type(layer).__name__)
    settings = {name: _simplest(vars(layer)[name]) for name in _SETTINGS.split() if name in vars(layer)}
    return f"{family} {settings}"


def _simplest(value: Any) -> Any:
    """Flax takes a number for all axes, so `1` and `((1, 1), (1, 1))` are the same padding."""
    if not isinstance(value, tuple | list):
        return value
    items = list(map(_simplest, value))
    return items[0] if items and items.count(items[0]) == len(items) else items


@dataclasses.dataclass
class Changes:
    replaced: list[str] = dataclasses.field(default_factory=list)
    """The paths at which other code runs now."""
    ported: list[str] = dataclasses.field(default_factory=list)
    """The paths at which a class of the user's has the name of the source's, as those from `flax_source` have."""
    orders: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    """For each changed stack, by its path: for each of its blocks, the position of an original one with that code."""


def changes_in(model: nnx.Module, before: Roles) -> Changes:
    now, changes = roles_of(model), Changes()
    stacks = {path: items for path, node in walk(model) if (items := stack_of(node)) is not None}
    nodes, settled = dict(walk(model)), list[str]()
    for path, role in before.items():
        if path.startswith(tuple(settled)):
            continue
        if not _stands_for(now.get(path, ""), role):
            is_port = is_port_of(nodes.get(path), role.partition(" ")[0])
            (changes.ported if is_port else changes.replaced).append(path.removesuffix("."))
            settled.append(path)
        elif role == _STACK:
            originals = _blocks(before, path)
            order = _order([_below(now, f"{path}{item.name}.") for item in stacks[path]], originals)
            if order is None and len(stacks[path]) != len(originals):
                changes.replaced.append(path.removesuffix("."))
            elif order is None:
                continue  # the comparison of its blocks will tell what has changed in them
            elif order != list(range(len(originals))):
                changes.orders[path.removesuffix(".")] = order
            settled.append(path)
    return changes


def _stands_for(role: str, original: str) -> bool:
    """`quantize` leaves tensors in the place of a folded batch norm that make the source's do nothing."""
    return role == original or (role == _FOLDED and original.startswith(_BATCH_NORM))


def _below(roles: Roles, prefix: str) -> Roles:
    return {path.removeprefix(prefix): role for path, role in roles.items() if path.startswith(prefix)}


def _blocks(roles: Roles, stack: str) -> list[Roles]:
    return [_below(roles, stack + name) for name in _below(roles, stack) if name.count(".") == 1]


def _order(blocks: list[Roles], originals: list[Roles]) -> list[int] | None:
    """Of several equal originals it takes the nearest. None if a block has none."""
    order = []
    for position, block in enumerate(blocks):
        equal = [index for index, original in enumerate(originals) if block == original]
        if not equal:
            return None
        order.append(min(equal, key=lambda index: abs(index - position)))
    return order
