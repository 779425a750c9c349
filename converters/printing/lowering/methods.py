"""Goes through the graphs from the top module down, so that each knows the types that its callers give it."""

import collections
import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from flax import nnx

from converters.graph.builder import bound_inputs
from converters.graph.dataflow import operator_of
from converters.graph.nodes import (
    CACHED,
    Argument,
    Callee,
    Graph,
    Items,
    Node,
    Ref,
    Target,
    leaves,
    reads,
    stem,
    substitute,
)
from converters.graph.stacks import stacks_in
from converters.graph.variables import Member, Weight
from converters.layers.containers import channel_axis_of
from converters.model.interface import source_of, stored_graphs
from converters.model.runtime.packing import PACKING
from converters.model.runtime.signature import FORWARD
from converters.ops.guards import GUARDS
from converters.ops.python import MUTATORS, PYTHON
from converters.ops.registry import OPERATORS, pure_form
from converters.ops.tensors import QUERIES
from converters.printing.lowering import attention, guards, layout
from converters.printing.lowering.control import CONTROL
from converters.printing.lowering.rewriter import Rewriter, is_elementwise
from converters.printing.lowering.types import COMPARISONS, Type, joined, result_of, result_of_layer, tensor
from converters.printing.lowering.writes import OVERWRITE
from converters.printing.parts import SEQUENTIAL, Each, Part, Tree, blamed_on
from converters.printing.syntax import Unwritable
from fusedops import MultiHeadAttention
from fusedops.recurrent import Recurrent

Key = tuple[Part, str]
"""A module, and the name of one of its graphs."""


_ROWS, _SIZES = Type("packed", name="packed"), Type("packed", name="batch_sizes")
_PADDED = Type("tuple", items=((0, tensor(name="padded")), (1, tensor(int, (None,), name="lengths"))))
_PACKED = {
    "_pack_padded_sequence": Type("tuple", items=((0, _ROWS), (1, _SIZES))),
    "_pad_packed_sequence": _PADDED,
    "fusedops.unpack": _PADDED,
    "fusedops.repack": _ROWS,
    "fusedops.count_sequences": tensor(int, (), is_host=True),
}
"""What each of the operators on packed sequences gives."""


class Lowered(NamedTuple):
    graph: Graph
    types: dict[str, Type]
    result: Type


def graph_name(part: Part, method: str) -> str:
    """A module that the user has moved may have its code under another of the names for `forward`."""
    if method in part.graphs:
        return method
    if FORWARD.fullmatch(method) and len(others := list(filter(FORWARD.fullmatch, part.graphs))) == 1:
        return others[0]
    raise Unwritable(f"it calls `{method}` of a {part.kind}, which has no such code")


def _changes_state(node: Node) -> bool:
    operator = operator_of(node)
    writes_member = node.op == OVERWRITE and isinstance(node.args[0], Member)
    return node.op in (*MUTATORS, "set_state") or writes_member or bool(operator and operator.statistics)


class Lowering:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.lowered: dict[Key, Lowered] = {}
        self.calls = collections.defaultdict[Key, list[tuple[Key, Node]]](list)
        """For each graph, the nodes that call it, each with the graph that it is in."""
        self._inputs: dict[Key, dict[str, Type]] = {}
        nodes = [
            (part, name, node) for part in tree.parts.values() for name, g in part.graphs.items() for node in g.walk()
        ]
        self.has_state = any(_changes_state(node) for _, _, node in nodes)
        writes = ((part, node.args[0]) for part, _, node in nodes if node.op == OVERWRITE)
        self.overwritten = {id(tree.at(part, root.path)) for part, root in writes if isinstance(root, Member)}
        for part, name, node in nodes:
            if node.op == "call" and not part.container:
                with blamed_on(part):
                    self._note_call((part, name), node)

        # A later call may show that less is known of an input than the first did. Then all is done again.
        settled = None
        while settled != (settled := dict(self._inputs)) or not self.lowered:
            self.lowered = {}
            for part in reversed(tree.parts.values()):
                for name in part.graphs if part.is_class and not part.container else ():
                    if part is tree.top or (part, name) not in self.lowered:
                        self.method(part, name, {})
            if not self.lowered:
                break

    def _note_call(self, caller: Key, node: Node) -> None:
        part, callee = caller[0], node.args[0]
        if callee.module in stacks_in(part.graphs[caller[1]]):
            callee = Each(callee.module, callee.method)
        for inner in map(self.tree.part_of, self.tree.callees(part, callee)):
            if inner and inner.is_class and not inner.container:
                self.calls[inner, graph_name(inner, callee.method)].append((caller, node))

    def method(self, part: Part, name: str, given: dict[str, Type]) -> Type:
        """The type of the result."""
        key = part, name
        types = {each: given.get(each, Type()).for_another_graph() for each in part.graphs[name].inputs}
        if key in self._inputs:
            types = {each: joined(self._inputs[key][each], type) for each, type in types.items()}
        if key not in self.lowered or types != self._inputs[key]:
            self._inputs[key] = types
            self.lowered[key] = Lowered(Graph((), (), None), {}, Type())  # for a method that calls itself
            with blamed_on(part):
                self.lowered[key] = Method(self, key).run(types)
        return self.lowered[key].result

    def is_unused(self, key: Key, name: str) -> bool:
        """Whether a value is at most returned, to callers that do not use it."""
        graph = key[0].graphs[key[1]]
        if name in reads(graph.nodes) or name not in reads(graph.output):
            return name not in reads(graph)
        if not self.calls[key] or not isinstance(graph.output, tuple) or reads(graph.output).count(name) != 1:
            return False
        if Ref(name) not in graph.output:
            return False
        position = graph.output.index(Ref(name))
        targets = [
            (caller, node.target[position] if isinstance(node.target, tuple) else ())
            for caller, node in self.calls[key]
        ]
        return all(isinstance(target, str) and self.is_unused(caller, target) for caller, target in targets)


def _label_of(name: str) -> str:
    """The name of a script's variable. An export or a Paddle program names a value after its operator."""
    label = re.sub(r"(\.\d+|_?\d+)+$", "", stem(name))
    is_generated = pure_form(label) in OPERATORS or label in PYTHON or not re.fullmatch(r"[a-z][a-z_]*", label)
    return "" if is_generated or label in ("input", "sym_size_int", "ret") else label


class Method:
    """Lowers one graph."""

    def __init__(self, lowering: Lowering, key: Key) -> None:
        self.lowering, self.key, self.tree, self.part = lowering, key, lowering.tree, key[0]
        self.graph = self.part.graphs[key[1]]
        self.source = source_of(self.part.module)
        self.b = Rewriter(lambda member: self.tree.at(self.part, member.path), lowering.has_state, bool(self.source))
        self.values: dict[str, Argument] = {}
        self.choices: dict[Ref, tuple[Argument, dict[bool, Argument]]] = {}
        """For the result of a branch: its condition, and the value on each side that is known outside the branch."""
        self.tracks_gradients = True
        queries = [Ref(str(node.target)) for node in self.graph.walk() if node.op == "is_grad_enabled"]
        stores = (node for node in self.graph.walk() if node.op == "_set_item" and node.args[2] in queries)
        self._modes: dict[Argument, Argument] = {node.args[0]: True for node in stores if node.args[1] == "prev"}
        """A script's `no_grad` is an object, which holds the mode before it."""

    def run(self, given: dict[str, Type]) -> Lowered:
        b = self.b
        for name in self.graph.inputs:
            b.types[name] = self._input_type(name, given[name]).replace(name=stem(name))
            self.values[name] = Ref(name)
        for name in self.graph.inputs if self.source else ():
            if name in self.graph.fixed:
                guards.require_equal(b, Ref(name), self.graph.fixed[name])
            elif self.part.module.dtype is not None and b.types[name].is_float and name not in self.graph.defaults:
                self.values[name] = b.emit("astype", Ref(name), tensor(self.part.module.dtype).dtype)
        output = self.block(self.graph)
        return Lowered(
            self.graph.replace(nodes=tuple(b.nodes), output=output), b.types, b.type(output).for_another_graph()
        )

    def _input_type(self, name: str, given: Type) -> Type:
        declared = {spec.name: spec for spec in self.source.signature.inputs} if self.source else {}
        is_ragged = any(node.op == "ragged.accept" for node in self.graph.nodes)
        if (spec := declared.get(stem(name))) and self.key[1] == "forward" and not is_ragged:
            dtype = None if "mask" in name and spec.dtype != "bool" else spec.dtype  # a tokenizer's may be boolean
            return tensor(dtype, [None if size < 0 else size for size in spec.shape])
        if (sizes := self.graph.sizes.get(name)) is not None:
            return tensor(given.dtype if given.kind == "tensor" else None, sizes)
        if not given.kind and self._is_rotary_table(name):
            return Type("tuple", items=tuple(enumerate([tensor(None, (None,) * 3)] * 2)))
        if given.kind in ("", "none") and name in self._used_as_tensors:
            return tensor()
        return Type() if given.kind == "none" else given

    def _is_rotary_table(self, name: str) -> bool:
        """A block of a language model gets cosines and sines of `[batch, length, depth]`. No graph records that."""
        graphs = (method for part in self.tree.parts.values() for method in stored_graphs(part.module))
        takers = (node for node in self.graph.nodes if node.op == "identity" and node.args == (Ref(name),))
        is_pair = any(isinstance(node.target, tuple) and len(node.target) == 2 for node in takers)
        return name == "position_embeddings" and is_pair and any(method.startswith(CACHED) for method in graphs)

    @functools.cached_property
    def _used_as_tensors(self) -> set[str]:
        takers = [n for n in self.graph.walk() if n.op in OPERATORS and n.op not in PYTHON and n.args]
        firsts = [
            n.args[0] for n in takers if next(iter(OPERATORS[n.op].signature.parameters)) == "x" and "." not in n.op
        ]
        calls = (n for n in self.graph.walk() if n.op == "call" and len(n.args) == 2)
        firsts += [n.args[1] for n in calls if self._takes_a_tensor(self.tree.at(self.part, n.args[0].module))]
        return {value.name for value in firsts if isinstance(value, Ref)}

    @staticmethod
    def _takes_a_tensor(layer: Any) -> bool:
        return result_of_layer(layer, Type()).kind == "tensor"

    @contextlib.contextmanager
    def scope(self) -> Iterator[list[Node]]:
        outer = dict(self.values)
        with self.b.scope() as nodes:
            yield nodes
        self.values = outer

    @staticmethod
    def common_type(types: Iterable[Type]) -> Type:
        return functools.reduce(joined, types, Type("none"))

    def block(self, graph: Graph, inputs: Sequence[Argument] | None = None) -> Argument:
        if inputs is not None:
            self.values |= dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            self._bind(node.target, CONTROL[node.op](self, node) if node.op in CONTROL else self._node(node))
        return self.resolve(graph.output)

    def _bind(self, target: Target, value: Argument) -> None:
        if isinstance(target, str):
            is_shared = self.b.has_state and isinstance(value, Items)
            self.values[target] = value = self.b.add("list", value) if is_shared else value
            if isinstance(value, Ref) and value.name not in self.graph.inputs and (label := _label_of(target)):
                self.b.types[value.name] = self.b.type(value).replace(label=label)
        elif target:
            items = self.b.unpack(value, len(target)) if value is not None else [None] * len(target)
            for name, item in zip(target, items, strict=True):
                self._bind(name, item)

    def resolve(self, argument: Argument) -> Any:
        return substitute(argument, self._leaf)

    def _leaf(self, leaf: Argument) -> Argument:
        b, dtype = self.b, self.part.module.dtype
        if isinstance(leaf, Ref):
            value = self.values[leaf.name]
            if not isinstance(value, Ref):
                return value
            condition, known = self.choices.get(value, (None, {}))
            return known.get(b.facts.get(condition), b.facts.get(value, value))  # type: ignore[arg-type]
        if isinstance(leaf, Weight):
            parts = Items(self._in_source_layout(self._as_it_is_now(Member(path)), leaf) for path in leaf.paths)
            whole = parts[0] if len(parts) == 1 else b.emit("cat", parts, leaf.axis)
            return whole if dtype is None or leaf.layout.is_complex else b.emit("astype", whole, tensor(dtype).dtype)
        if isinstance(leaf, Member) and dtype is not None and type(b.variable_at(leaf)) is nnx.Param:
            return b.emit("astype", self._as_it_is_now(leaf), tensor(dtype).dtype)
        return self._as_it_is_now(leaf) if isinstance(leaf, Member) else leaf

    def _as_it_is_now(self, member: Member) -> Argument:
        """A Variable that the model writes to must be read at this point, and not where its value is used."""
        is_written = id(self.b.variable_at(member)) in self.lowering.overwritten
        return self.b.add("identity", member, gives=self.b.type(member)) if is_written else member

    def _in_source_layout(self, x: Argument, weight: Weight) -> Argument:
        b, layout = self.b, weight.layout
        x = b.emit("view_as_complex", x) if layout.is_complex else x
        x = b.emit("flip", x, Items(layout.flip)) if layout.flip else x
        x = x if layout.axes is None else b.emit("permute", x, layout.axes)
        return x if layout.shape is None else b.emit("reshape", x, Items(layout.shape))

    def _node(self, node: Node) -> Argument:
        b, op, operator = self.b, node.op, operator_of(node)
        given = node.replace(args=self.resolve(node.args), kwargs={k: self.resolve(v) for k, v in node.kwargs.items()})
        if op in OPERATORS or op == "call":
            given = self._with_rows(given)
        # Where gradients are off, it is enough to stop them on the way into a chain of operators.
        is_known = all(b.type(x).kind in ("tensor", "number", "none", "text") for x in leaves(given))
        if stops_operands := is_known and not self.tracks_gradients and operator is not None and not operator.view:
            given = substitute(given, self._without_gradient)
        match op:
            case "is_grad_enabled":
                return self.tracks_gradients
            case "set_grad_enabled" if isinstance(given.args[0], bool):
                self.tracks_gradients = given.args[0]
                return None
            case "_set_item" if isinstance(node.args[0], Ref) and node.args[0] in self._modes:
                self._modes[node.args[0]] = given.args[2]
                return None
            case "field" if isinstance(node.args[0], Ref) and node.args[0] in self._modes:
                return self._modes[node.args[0]]
            case "get_state":
                return b.add("get_state", node.args[0], gives=b.type(node.args[0]).replace(shape=None))
            case "set_state":
                return b.add("set_state", node.args[0], given.args[1])
            case "overwrite":
                return self._overwrite(node.args[0], *given.args)
            case "check_constant" if self.part is not self.tree.top:
                return None
            case _ if op in GUARDS:
                pretrained = self.source and self.source.pretrained
                return guards.check(b, given, bool(pretrained and pretrained.library == "transformers"))
            case "call":
                result = self._call(*given.args, **given.kwargs)
            case "fusedops.attention":
                is_unused = isinstance(node.target, tuple) and self.lowering.is_unused(self.key, str(node.target[1]))
                result = attention.spelled_attention(b, given, not is_unused, self._call)
            case _ if op in PACKING:
                return b.add(op, *given.args, gives=_PACKED[op])
            case _ if op in OPERATORS or op in PYTHON or op in ("isinstance", "extended"):
                result = b.emit(op, *given.args, **given.kwargs)
            case _:
                raise Unwritable(f"it has the operator `{op}`")
        if stops_operands:
            b.constants.add(result)
            return result
        has_no_gradient = op in COMPARISONS or (op in PYTHON and op not in OPERATORS)
        if self.tracks_gradients or has_no_gradient or (operator and operator.view) or result in given.args[:1]:
            return result
        return self._detached(result, node.target)

    def _without_gradient(self, x: Argument) -> Argument:
        is_buffer = isinstance(x, Member) and not isinstance(self.b.variable_at(x), nnx.Param)
        return self.b.emit("detach", x) if self.b.is_tensor(x) and not is_buffer else x

    def _detached(self, value: Argument, target: Target) -> Argument:
        if isinstance(target, tuple):
            items = self.b.unpack(value, len(target)) if target else ()
            return tuple(self._detached(*pair) for pair in zip(items, target, strict=True))
        type = self.b.type(value)
        if type.kind == "tensor":
            return self.b.emit("detach", value)
        return self.b.add("detached", value, gives=type) if type.kind in ("fields", "tuple", "") else value

    def _overwrite(self, root: Argument, old: Argument, new: Argument, is_tracked: bool) -> Argument:
        b = self.b
        if b.type(old).kind == "list":
            raise Unwritable("it has a `+=` on a list. In the source, call `extend`")
        if not (is_tracked and self.tracks_gradients):
            is_constant = b.emit("detach", old) == old
            is_constant |= isinstance(root, Member) and not isinstance(b.variable_at(root), nnx.Param)
            new = b.emit("detach", new) if is_constant else b.add("straight_through", new, old, gives=b.type(new))
        return b.add("assign", root, new) if isinstance(root, Member) else new

    def _with_rows(self, node: Node) -> Node:
        """An operator or a layer takes the rows of a packed sequence, which must first be gathered."""
        b = self.b
        if node.op == "call" and self.tree.part_of(self.tree.at(self.part, node.args[0].module)):
            return node

        def read(leaf: Argument) -> Argument:
            if not (isinstance(leaf, Ref) and b.type(leaf).kind == "packed"):
                return leaf
            return b.add("packed_shape" if node.op in QUERIES else "packed_rows", leaf, gives=tensor())

        return substitute(node, read)

    def _call(self, callee: Callee, /, *args: Argument, **kwargs: Argument) -> Argument:
        b, targets = self.b, self.tree.callees(self.part, callee)
        plain = type(callee)(callee.module, callee.method)
        if callee.channel_axis is not None:
            return layout.with_channels_last(b, args[0], callee.channel_axis, functools.partial(self._call, plain))

        inner = self.tree.part_of(targets[0]) if len(targets) == 1 and not isinstance(callee, Each) else None
        if len(targets) == 1 and isinstance(targets[0], MultiHeadAttention | Recurrent):  # None is each default
            args = args[:1] if args[1:] in ((None,), args[:1] * 2) else args
            kwargs = {name: value for name, value in kwargs.items() if value is not None}
        if inner and (inner.function or inner.container):
            args, kwargs, plain = (*args, *kwargs.values()), {}, Callee(callee.module)
        if inner and inner.function and (found := layout.transposed(b, args[0])):
            if inner.function.op == "identity" or is_elementwise(inner.function):
                return b.emit("permute", self._call(plain, found[0]), found[1])
            if layout.takes_channels_last(inner.function.op) and layout.image_in(b, args[0]):
                gives = self._result_of(targets[0], plain.method, [b.type(found[0])], {})
                return b.emit("permute", b.add("call", plain, found[0], gives=gives, channels_last=True), found[1])

        args = tuple(map(self._packed, args))
        kwargs = {name: self._packed(value) for name, value in kwargs.items()}
        types, named = list(map(b.type, args)), {name: b.type(value) for name, value in kwargs.items()}
        gives = self.common_type(self._result_of(target, callee.method, types, named) for target in targets)
        node = Node("call", (plain, *args), kwargs, b.new(gives).name)
        b.nodes.append(node)
        b.makers[str(node.target)] = node
        return Ref(str(node.target))

    def _packed(self, value: Argument) -> Argument:
        """A tuple that has only been taken apart and put together again is passed on as it came."""
        made = self.b.maker(value[0], "identity") if type(value) is tuple and value else None
        return made.args[0] if made and tuple(Ref(str(name)) for name in made.target) == value else value

    def _result_of(self, target: Any, method: str, args: list[Type], kwargs: dict[str, Type]) -> Type:
        inner = self.tree.part_of(target)
        x = (*args, *kwargs.values(), Type())[0]
        if inner is None:
            return result_of_layer(target, x, kwargs)
        if inner.container == SEQUENTIAL:
            for layer in inner.members.values():
                x = self._result_of(layer, "forward", [x], {})
                if inner.channels_first and channel_axis_of(layer):
                    x = x.replace(shape=x.shape and (None,) * len(x.shape))
            return x
        if inner.function:
            if inner.function.op == "identity":
                return x
            node = inner.function.replace(args=(Ref("x"), *inner.function.args[1:]))
            return result_of(
                node, lambda each: x.replace(kind="tensor") if isinstance(each, Ref) else self.b.type(each)
            )
        name = graph_name(inner, method)
        defaults = {
            each: self.b.type(value)
            for each, value in inner.graphs[name].defaults.items()
            if not reads(value) and not isinstance(value, Member)
        }
        return self.lowering.method(
            inner, name, bound_inputs(inner.graphs[name].replace(defaults=defaults), args, kwargs)
        )
