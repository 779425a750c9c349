"""What a converted model offers to the rest of the package. No other file touches its private attributes.

These are functions and not methods, because each attribute of a `Model` is a name that the source's submodules cannot
have. The records are static attributes, so they are not in `nnx.state` and add nothing to a user's checkpoints.
"""

import re
from collections.abc import Mapping
from typing import Any

from flax import nnx

from converters.common.errors import ConversionError, printable
from converters.common.ties import Lender
from converters.common.trees import Path, follow
from converters.graph.nodes import CACHED, Graph
from converters.graph.provenance import Attributes, LoadRecord, Source, UnusedTensor
from converters.graph.stacks import Item, stacks_in, unrolled

PRIVATE_NAMES = frozenset({
    "_kind", "_order", "_methods", "_used", "_implementation", "_source", "_spare", "_loaded",
    "_watcher", "_blocks", "_attributes", "_stack", "_ties", "_borrows", "_namings", "_skips_padding",
    "_output_layers",
})  # fmt: skip

Block = tuple[Path, ...]
"""A repeated part of a model: the path of a submodule or, in a flat graph, those of several layers."""


class GraphModule(Lender):
    """A module that computes by running graphs. `Model` is the only subclass; it adds what users call.

    Args:
      kind: the name of the source module's class.
      members: its submodules and Variables, in the source's order.
      methods: a graph for `forward`, and for any other method of a scripted model.
      used: the names of the members that some graph reaches.
      rngs: the stream of its graphs' random operators, if they have any.
    """

    def __init__(
        self,
        kind: str,
        members: Mapping[str, nnx.Module | nnx.Variable],
        methods: Mapping[str, Graph],
        *,
        used: frozenset[str],
        rngs: nnx.RngStream | None,
    ) -> None:
        # Flax needs static attributes that can be hashed, so the mappings are kept as pairs.
        self._kind = kind
        self._order = tuple(members)
        self._methods = tuple(methods.items())
        self._used = used
        self._implementation: str | None = None
        self.deterministic = self.use_running_average = True
        self.dtype: Any = None
        self.precision: Any = None
        self.rngs = nnx.data(rngs)
        for name, member in members.items():
            super().__setattr__(name, member)


def _get(node: Any, name: str, default: Any = None) -> Any:
    """Works for anything that `walk` finds, and for a module that Flax has only begun to rebuild."""
    return vars(node).get(name, default) if isinstance(node, nnx.Module) else default


# The structure of a converted module. Any other module has no graphs or members.


def kind_of(module: GraphModule) -> str:
    return _get(module, "_kind", "Model")


def stored_graphs(module: Any) -> dict[str, Graph]:
    return dict(_get(module, "_methods", ()))


def graphs_of(module: Any) -> dict[str, Graph]:
    """What it runs now: each loop over a stack has become a call of each layer that the stack holds."""
    graphs = {name: graph for name, graph in stored_graphs(module).items() if not name.startswith(CACHED)}
    for name, graph in graphs.items():
        if paths := stacks_in(graph):
            graphs[name] = unrolled(graph, tuple(_items_at(module, path) for path in paths))
    return graphs


def _items_at(module: GraphModule, path: Path) -> tuple[Item, ...]:
    try:
        items = stack_of(follow(module, path))
    except AttributeError:
        items = None
    if items is None:
        raise ConversionError(printable(f"The model needs the list `{'.'.join(path)}`, which has been removed."))
    return items


def set_graphs(module: GraphModule, graphs: Mapping[str, Graph]) -> None:
    """A stack that they no longer loop over can no longer be changed."""
    before, after = ({path for g in each.values() for path in stacks_in(g)} for each in (stored_graphs(module), graphs))
    for path in before - after:
        set_stack(follow(module, path), None)
    module._methods = tuple(graphs.items())


def stack_of(module: Any) -> tuple[Item, ...] | None:
    """The layers of a list that is run by a loop, and that may therefore be changed."""
    return _get(module, "_stack")


def set_stack(module: GraphModule, items: tuple[Item, ...] | None) -> None:
    module._stack = items  # type: ignore[attr-defined]
    if items is not None:
        module._order = tuple(item.name for item in items)
        module._used = frozenset(module._order)


def attributes_of(module: Any) -> Attributes | None:
    return _get(module, "_attributes")


def set_source_attributes(module: GraphModule, attributes: Attributes) -> None:
    module._attributes = attributes  # type: ignore[attr-defined]


def member_names(module: Any) -> tuple[str, ...]:
    """Those of the source, in its order. The user may have added or removed some since."""
    return _get(module, "_order", ())


def set_member_names(module: GraphModule, names: tuple[str, ...]) -> None:
    module._order = names


def used_names(module: Any) -> frozenset[str]:
    return _get(module, "_used", frozenset())


def set_used_names(module: GraphModule, names: frozenset[str]) -> None:
    module._used = names


def back_end_of(module: GraphModule) -> str | None:
    """The `implementation` that the operators in its graphs prefer."""
    return _get(module, "_implementation")


def set_back_end(module: GraphModule, implementation: str | None) -> None:
    module._implementation = implementation


def blocks_of(module: GraphModule) -> tuple[Block, ...]:
    """Those below it that the backward pass computes again. They are not saved."""
    return _get(module, "_blocks", ())


def set_blocks(module: GraphModule, blocks: tuple[Block, ...]) -> None:
    module._blocks = blocks  # type: ignore[attr-defined]


def skips_padding(module: GraphModule) -> bool:
    """Whether its results may be arbitrary at padded positions. This is not saved."""
    return _get(module, "_skips_padding", False)


def set_skips_padding(module: GraphModule) -> None:
    module._skips_padding = True  # type: ignore[attr-defined]


# What a module remembers of where its weights came from.


def source_of(module: Any) -> Source | None:
    """Only a whole converted model has one."""
    return _get(module, "_source")


def set_source(module: nnx.Module, source: Source) -> None:
    module._source = source  # type: ignore[attr-defined]


def unused_tensors_of(module: Any) -> tuple[UnusedTensor, ...]:
    """The source's tensors that a converted module has no Variable for."""
    return _get(module, "_spare", ())


def set_unused_tensors(module: nnx.Module, tensors: tuple[UnusedTensor, ...]) -> None:
    module._spare = tensors  # type: ignore[attr-defined]


def is_port_of(module: Any, kind: str) -> bool:
    """Whether it is the user's module for that class of the source. `flax_source` numbers several for one class."""
    if not isinstance(module, nnx.Module) or isinstance(module, GraphModule):
        return False
    classes = (
        cls for cls in type(module).__mro__ if not cls.__module__.startswith(("flax.", "fusedops.", "converters."))
    )
    return any(re.fullmatch(rf"{re.escape(kind)}_?\d*", cls.__name__) for cls in classes)


def output_layers_of(module: Any) -> tuple[str, ...]:
    """For a model from `export_flax`, whose code cannot be followed: the paths of its output layers' weights."""
    return _get(module, "_output_layers", ())


def set_output_layers(module: nnx.Module, paths: tuple[str, ...]) -> None:
    module._output_layers = paths  # type: ignore[attr-defined]


def load_record_of(module: Any) -> LoadRecord | None:
    """Only a module that was passed to `load_weights` has one."""
    return _get(module, "_loaded")


def set_load_record(module: nnx.Module, record: LoadRecord) -> None:
    module._loaded = record  # type: ignore[attr-defined]
