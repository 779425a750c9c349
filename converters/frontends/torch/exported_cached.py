"""Adds the export of a step of generation to the units of the same live module.

The step is cut into the same calls as `forward` was. A module whose code differs with a cache gets that code as a
method `_cached_forward`. Any other needs nothing, so the step runs the same layers.
"""

import functools
import itertools

from converters.common.errors import ConversionError
from converters.formats.pt2 import Exported
from converters.frontends.torch.exported import record
from converters.frontends.torch.exported_methods import with_new_names
from converters.frontends.torch.shared import is_standard_class
from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.nodes import CACHED, Argument, Callee, Graph, Literal, Node, Ref, leaves, stem, substitute
from converters.graph.outlining import outline_methods
from converters.graph.units import Tensor, Unit, constant
from converters.passes.support import missing_operator


def add_cached_methods(root: Unit, exported: Exported) -> tuple[tuple[str, bool], ...]:
    """Returns the step's `known_modules`. If it raises, no unit has a new method."""
    entry, _, run, outputs, shapes, _ = record(exported, functools.partial(_find_tensor, root, exported))
    (logits,) = outputs.values()
    body, methods = outline_methods(root, run, logits, shapes)
    methods[Callee(root)] = entry.replace(nodes=entry.nodes + body.nodes, output=body.output)

    own = {callee: graph for callee, graph in methods.items() if not _is_as_without_cache(callee, graph)}
    for callee, graph in own.items():
        _check(callee.module, graph)
    for callee, graph in own.items():
        # Its callers are the step's other graphs, or a wrapper that was written for `forward` and its `use_cache`.
        graph = rewrite(graph, _without_dropout, blocks=True).replace(fixed={})
        callee.module.methods[CACHED + callee.method] = with_new_names(graph, shapes, root.shapes)
    changed = {callee.module for callee in own}
    return tuple(sorted({(callee.module.class_name, callee.module in changed) for callee in methods}))


def _find_tensor(root: Unit, exported: Exported, name: str, kind: str, requires_grad: bool) -> Argument:
    *path, attribute = name.split(".")
    if kind == "tensor_constant":
        # Each export numbers the tensors that the code makes, so their names say nothing about those of `forward`.
        array = exported.constants[name]
        if attribute.startswith("lifted_tensor") or not isinstance(constant(name, array), Tensor):
            return Literal.of(array)
    if not isinstance(tensor := root.descend(path).members.get(attribute), Tensor):
        raise ConversionError(f"with a cache it reads `{name}`, which it does not read without one")
    return tensor


def _is_as_without_cache(callee: Callee, graph: Graph) -> bool:
    unit = callee.module
    if is_standard_class(unit.kind) and not unit.children and unit.methods:  # PyTorch's own layers have no cache
        return True
    usual = unit.methods.get(callee.method)
    return usual is not None and _numbered(usual) == _numbered(graph)


def _numbered(graph: Graph) -> Graph:
    """Without the names that an export has made up, and the sizes that only choose among a module's methods."""
    serials = itertools.count()
    rename = functools.cache(lambda name: stem(name) if name in graph.inputs else f"%{next(serials)}")
    numbered = substitute(graph, lambda leaf: Ref(rename(leaf.name)) if isinstance(leaf, Ref) else leaf, rename)
    return numbered.replace(sizes={})


def _check(unit: Unit, graph: Graph) -> None:
    """The step must have no say in whether the model converts, or in which members its modules have."""
    if missing := next(filter(None, map(missing_operator, graph.walk())), None):
        raise ConversionError(f"with a cache it needs the operator `{missing}`")
    if not unit.methods or not _members_in(graph) <= _members_in(tuple(unit.methods.values())):
        raise ConversionError(f"with a cache its {unit.class_name} uses other weights or modules than without one")


def _members_in(part: Graph | tuple[Graph, ...]) -> set[Unit | Tensor]:
    found = (leaf for leaf in leaves(part) if isinstance(leaf, Callee | Tensor))
    return {leaf.module if isinstance(leaf, Callee) else leaf for leaf in found}


def _without_dropout(b: Builder, node: Node) -> Argument:
    """It is never on here, and the passes would add a layer for it."""
    return node.args[0] if node.op in ("dropout", "dropout_") and node.args[2] is False else KEEP
