"""Turns a tree of calls into a graph for each unit.

A module whose call has an `Interface` takes and returns just what its source does. Any other gets the values that it
reads as its inputs, and returns those that later code reads.

A source may also pass a tensor around the arguments and results, in an attribute or in an object of its own. Such a
value is put aside by a `stash` node where it is made, and fetched by a `stashed` node where it is read.
"""

import collections
from collections.abc import Sequence

from converters.graph.builder import KEEP, Builder, fresh, refs, rewrite
from converters.graph.calls import Call, Fork, Interface, Step, calls_in, defined_names, free_names, nodes_in
from converters.graph.dataflow import is_pure
from converters.graph.nests import build, take_apart
from converters.graph.nodes import Argument, Callee, Graph, Keyed, Node, Ref, leaves, names, reads, substitute
from converters.graph.units import Shape, Tensor, Unit


def outline(root: Unit, run: Call, output: Argument) -> Graph:
    """Gives the units below `root` their methods, and returns the graph of `run` itself."""
    body, methods = outline_methods(root, run, output, root.shapes)
    for callee, graph in methods.items():
        callee.module.methods[callee.method] = graph
    return body


def outline_methods(
    root: Unit, run: Call, output: Argument, shapes: dict[str, Shape]
) -> tuple[Graph, dict[Callee, Graph]]:
    """The graph of `run` itself, and that of each call below it. `shapes` gets those of the values that are added."""
    outliner = _Outliner(root, run, shapes)
    body = outliner.block(run.steps, output)
    of_inputs = outliner.stash(list(outliner.to_stash))
    return _without_aliases(body.replace(nodes=(*of_inputs, *body.nodes))), outliner.methods


class _Outliner:
    """It goes backwards through the steps, so that it knows of each value whether anything reads it."""

    def __init__(self, root: Unit, run: Call, shapes: dict[str, Shape]) -> None:
        self.shapes = shapes
        self.keys: dict[str, str] = {}
        """For each name that has been fetched from the stash, its key there."""
        self.to_stash: dict[str, None] = {}
        """Those of them whose makers are yet to come."""
        self.callees: dict[Call, Callee] = {}
        self.methods: dict[Callee, Graph] = {}
        counts = collections.Counter[Unit]()
        # The calls of eval mode are named first, so that `forward` is what a user who calls the module expects.
        for call in dict.fromkeys([*calls_in(run.steps, with_training=False), *calls_in(run.steps)]):
            if call.interface or any(nodes_in(call.steps)):
                unit = root.descend(call.path.split("."))
                unit.kind = call.kind
                self.callees[call] = Callee(unit, f"forward{counts[unit] or ''}")
                self.methods[self.callees[call]] = Graph((), (), None)
                counts[unit] += 1

    def block(self, steps: Sequence[Step], output: Argument) -> Graph:
        needed, kept = set(reads(output)), list[Node]()
        for step in reversed(steps):
            if isinstance(step, Node):
                nodes = self._node(step, needed)
            elif isinstance(step, Fork):
                nodes = self._fork(step, needed)
            elif step.interface:
                nodes = self._call(step, step.interface, needed)
            else:
                nodes = self._call_without_interface(step, needed)
            needed.update(reads(tuple(nodes)))
            kept += reversed(nodes)
        return Graph((), tuple(reversed(kept)), output)

    def stash(self, made: Sequence[str]) -> list[Node]:
        """The nodes that put aside those of these values which other modules fetch."""
        wanted = [name for name in dict.fromkeys(made) if name in self.to_stash]
        for name in wanted:
            del self.to_stash[name]
        return [Node("stash", (self.keys[name], Ref(name))) for name in wanted]

    def _fetch(self, name: str) -> Node:
        self.to_stash[name] = None
        return Node("stashed", (self.keys.setdefault(name, str(len(self.keys))),), {}, name)

    def _node(self, node: Node, needed: set[str]) -> list[Node]:
        stashing = self.stash(names(node.target))
        is_needed = stashing or needed.intersection(names(node.target)) or not is_pure(node)
        return [node, *stashing] if is_needed else []

    def _fork(self, fork: Fork, needed: set[str]) -> list[Node]:
        target = tuple(name for name in fork.choices if name in needed or name in self.to_stash)
        stashing = self.stash(target)
        in_training = self.block(fork.in_training, tuple(fork.choices[name][1] for name in target))
        in_eval = self.block(fork.in_eval, tuple(fork.choices[name][0] for name in target))
        if not (target or in_eval.nodes or in_training.nodes):
            return []
        return [Node("by_mode", (in_eval, in_training), {}, target), *stashing]

    def _call(self, call: Call, interface: Interface, needed: set[str]) -> list[Node]:
        callee, made = self.callees[call], set(defined_names(list(nodes_in(call.steps))))
        returned = [name for name in reads(interface.result) if name in made]
        stashing = self.stash(returned)
        fetching = [self._fetch(name) for name in sorted(needed & made - set(returned))]

        inner = Builder()
        result = build(inner, interface.result)
        body = self.block([*call.steps, *inner.nodes], result)
        self.methods[callee] = _without_aliases(self._with_parameters(body, call, interface))

        before, after = Builder(), Builder()
        args = build(before, interface.args)
        kwargs = {name: build(before, value) for name, value in interface.kwargs.items()}
        target = take_apart(after, interface.result, returned)
        return [*before.nodes, Node("call", (callee, *args), kwargs, target), *after.nodes, *stashing, *fetching]

    def _with_parameters(self, body: Graph, call: Call, interface: Interface) -> Graph:
        """Makes the body read from its source's parameters whatever it took from around it."""
        given = dict(interface.defaults) | dict(zip(interface.parameters, interface.args, strict=False))
        given |= interface.kwargs
        outer: dict[Argument, Ref] = {Ref(name): Ref(fresh(name)) for name in free_names(body.nodes, body.output)}
        outer |= {tensor: Ref(fresh()) for tensor in _passed_tensors(body, call, interface)}
        for value, local in outer.items():
            shape = value.array.shape if isinstance(value, Tensor) else self.shapes.get(value.name)
            if shape is not None:
                self.shapes[local.name] = shape

        entry, inputs, sizes = Builder(), [], {}
        unbound = {local.name for local in outer.values()}
        renamed: dict[str, str] = {}
        for parameter in interface.parameters:
            inputs.append(name := fresh(parameter))
            nest = substitute(given[parameter], lambda leaf: outer.get(leaf) if _is_value(leaf) else leaf)
            wanted = unbound.intersection(reads(nest))
            unbound -= wanted
            if wanted and isinstance(nest, Ref):
                renamed[nest.name] = name
                if (shape := self.shapes.get(nest.name)) is not None:
                    self.shapes[name] = shape
                    sizes[parameter] = tuple(size if isinstance(size, int) else None for size in shape)
            elif isinstance(nest, tuple):
                _check_constants(entry, parameter, Ref(name), given[parameter])
                items = Builder()
                if wanted:
                    entry.identity(Ref(name), into=take_apart(items, nest, wanted))
                entry.nodes += items.nodes
        for value, local in outer.items():
            if local.name in unbound:
                entry.nodes.append(self._fetch(value.name).replace(target=local.name))

        def localize(leaf: Argument) -> Argument:
            local = outer.get(leaf) if _is_value(leaf) else None
            return leaf if local is None else Ref(renamed.get(local.name, local.name))

        body = substitute(body, localize)
        fixed = {name: value for name, value in given.items() if not (_is_value(value) or isinstance(value, tuple))}
        # What it never reads may be left out, even if the source asks for it.
        unread = {name: None for name, value in given.items() if _is_value(value) and value not in outer}
        defaults = unread | dict(interface.defaults)
        return Graph(tuple(inputs), (*entry.nodes, *body.nodes), body.output, defaults, fixed, sizes)

    def _call_without_interface(self, call: Call, needed: set[str]) -> list[Node]:
        if (callee := self.callees.get(call)) is None:
            return []
        made = [name for node in nodes_in(call.steps) for name in names(node.target)]
        results = tuple(name for name in made if name in needed)
        target = results[0] if len(results) == 1 else results
        body = self.block(call.steps, refs(target))
        if not body.nodes:
            del self.methods[callee]
            return []
        inputs = tuple(free_names(body.nodes, body.output))
        self.methods[callee] = body.replace(inputs=inputs)
        return [Node("call", (callee, *refs(inputs)), {}, target)]


def _is_value(leaf: Argument) -> bool:
    """Whether it stands for a tensor or a size, and is no constant."""
    return not (leaf is None or isinstance(leaf, int | float | str | tuple))


def _passed_tensors(body: Graph, call: Call, interface: Interface) -> list[Tensor]:
    """The stored tensors that the module reads because they are among its arguments, and not as its own."""
    passed = [leaf for leaf in leaves(interface.arguments) if isinstance(leaf, Tensor)]
    read = {leaf for leaf in leaves(body) if isinstance(leaf, Tensor)} if passed else set()
    own = f"{call.path}."
    return [x for x in passed if x in read and not any(name.startswith(own) for name in (x.name, *x.aliases))]


def _check_constants(b: Builder, label: str, value: Ref, nest: Argument) -> None:
    """The body holds only for the Python values that were inside a nested argument."""
    if isinstance(nest, Keyed):
        op, _, keys, values = nest
        items = list(enumerate(values) if op == "named_tuple" else zip(keys, values, strict=True))
    else:
        items = list(enumerate(nest))
    for key, item in items:
        if isinstance(item, tuple):
            _check_constants(b, f"{label}[{key!r}]", b.getitem(value, key), item)
        elif not _is_value(item):
            b.check_constant(f"{label}[{key!r}]", b.getitem(value, key), item)


def _without_aliases(graph: Graph) -> Graph:
    """The capture has given a tensor a second name where one module would otherwise have hidden it from another."""
    return rewrite(graph, lambda b, node: node.args[0] if node.op == "alias" else KEEP, blocks=True)
