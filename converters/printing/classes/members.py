"""What each module's constructor assigns."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from flax import nnx

from converters.common.ties import members_of, ties_of
from converters.common.trees import Path
from converters.functional import public_name
from converters.graph.nodes import Node
from converters.ops.registry import OPERATORS
from converters.printing.classes.layers import corrections, layer_spec, variable_spec
from converters.printing.classes.specs import Build, Code, Constant, Layers, Spec
from converters.printing.code.operators import FUNCTIONS, options_of
from converters.printing.parts import LIST, Part, Tree
from converters.printing.syntax import Symbol, Unwritable, is_identifier

ITEMS = ""
"""The key for the layers of a subclass of `Sequential`, which go to its base class."""


class Share(NamedTuple):
    """A module or a Variable has a second path. Both start at the class that assigns it."""

    path: Path
    first: Path
    is_tie: bool


class Members:
    def __init__(self, tree: Tree, builds: Mapping[Part, Build]) -> None:
        """`builds` gains the call of each class's constructor, as the classes are made."""
        self.tree, self.builds = tree, builds
        self.shares = collections.defaultdict[Part, list[Share]](list)
        self._note_shares()

    def of(self, part: Part) -> dict[str, Spec]:
        if part.container:
            return {ITEMS: self._layers(part)}
        shared = {share.path for share in self.shares[part]}
        specs = {name: self._spec(name, member) for name, member in part.members.items() if (name,) not in shared}
        specs = {name: spec for name, spec in specs.items() if spec != Constant(None)}
        if part.base:
            specs = {ITEMS: Layers(LIST, {name: self._spec(name, x) for name, x in part.members.items()}, True)}
        if part.module.rngs is not None:
            specs["rngs"] = Code("rngs.dropout.fork()")
        return specs

    def corrections(self, part: Part) -> Iterator[tuple[Path, Spec]]:
        for name, member in part.members.items():
            inner = self.tree.part_of(member)
            found = corrections(member) if inner is None else () if inner.is_class else self.corrections(inner)
            yield from (((name, *path), spec) for path, spec in found)

    def _spec(self, name: str, member: Any) -> Spec:
        if isinstance(member, nnx.Variable):
            return variable_spec(name, member)
        if (inner := self.tree.part_of(member)) is None:
            return layer_spec(member)
        if inner.is_class:
            return self.builds[inner]
        if inner.container:
            return self._layers(inner)
        return Constant(None) if inner.function is None else _function_spec(name, inner.function)

    def _layers(self, part: Part) -> Layers:
        if part.module.rngs is not None:
            raise Unwritable("it has a list of layers with a random stream of its own")
        items = {name: self._spec(name, member) for name, member in part.members.items()}
        return Layers(part.container, items, part.is_numbered, part.channels_first)

    def _note_shares(self) -> None:
        """The innermost class around both paths assigns the one to the other."""
        classes = {part.path: part for part in self.tree.parts.values() if part.is_class}
        ties = {(*p.path, *tie.borrower) for p in self.tree.parts.values() for tie in ties_of(p.module)}
        first: dict[int, Path] = {}

        def visit(node: Any, path: Path) -> None:
            if (known := first.setdefault(id(node), path)) != path:
                inner = self.tree.part_of(node)
                if inner is None or inner.is_class or inner.container:
                    end = next(
                        end for end in reversed(range(len(path))) if path[:end] == known[:end] and path[:end] in classes
                    )
                    self.shares[classes[path[:end]]].append(Share(path[end:], known[end:], path in ties))
                return
            part = self.tree.part_of(node)
            members = part.members if part else members_of(node) if isinstance(node, nnx.Module) else {}
            for name, member in members.items():
                if isinstance(member, nnx.Module | nnx.Variable):
                    visit(member, (*path, name))

        visit(self.tree.top.module, ())


def _function_spec(name: str, node: Node) -> Spec:
    hint = "activation" if name.isdecimal() else name
    options = options_of(node) if node.op in OPERATORS else {}
    options.pop(next(iter(OPERATORS[node.op].signature.parameters)) if options else "", None)
    if node.op in FUNCTIONS and not options:
        return Constant(Symbol(FUNCTIONS[node.op]), hint=hint)
    if not is_identifier(public_name(node.op)):
        raise Unwritable(f"the operator {node.op!r} has no name that Python could import")
    function = Constant(Symbol(f"F.{public_name(node.op)}"), hint=hint)
    if not options:
        return function
    arguments = {key: Constant(_shortest(key, value), hint=key) for key, value in options.items()}
    return Build(Symbol("partial"), {"function": function, **arguments}, positional=1, takes_rngs=False)


def _shortest(name: str, value: Any) -> Any:
    """A window takes one number for all axes."""
    if not isinstance(value, tuple):
        return value
    is_uniform = name in ("kernel_size", "stride", "padding", "dilation") and len(set(value)) == 1
    return value[0] if is_uniform else tuple(value)
