"""The code and the signatures of a module's methods."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

from converters.graph.dataflow import is_constant
from converters.graph.nodes import Argument, Graph, Items, Literal, Ref, stem, substitute
from converters.graph.variables import Member
from converters.model.interface import source_of
from converters.model.runtime.signature import FORWARD
from converters.printing.classes.aligning import Variant
from converters.printing.code.calls import CALL, Signature, with_bound_calls
from converters.printing.lowering.methods import Key, Lowering
from converters.printing.lowering.pruning import pruned
from converters.printing.parts import Part
from converters.printing.syntax import Unwritable, assign, attribute, code, dtype_symbol, function, identifier


def variants_of(
    lowering: Lowering, part: Part, like: Part, signatures: Mapping[Key, Signature]
) -> dict[str, dict[str, Variant]]:
    """By the name of each written method, the graphs that it stands for."""
    methods: dict[str, dict[str, Variant]] = {}
    for name in () if part.container else part.graphs:
        graph, types, _ = lowering.lowered[part, name]
        graph = pruned(with_bound_calls(graph, lowering.tree, part, signatures))
        inputs = _written_inputs(graph, like.graphs.get("forward" if FORWARD.fullmatch(name) else name, graph))
        new = {own: f"{own}.{id(graph)}" for own in types} | inputs
        graph = _renamed(graph, new)
        variant = Variant(0, graph, {new[own]: type for own, type in types.items()}, inputs)

        if FORWARD.fullmatch(name) and all(_can_share(variant, other) for other in methods.get(CALL, {}).values()):
            methods.setdefault(CALL, {})[name] = variant
        else:
            methods[identifier(name, {*dir(nnx.Module), *part.members, *methods, "set_view"})] = {name: variant}
    return methods


def _written_inputs(graph: Graph, like: Graph) -> dict[str, str]:
    """A trace names the inputs of equal modules differently, so those of `like` are used."""
    is_traced = not (graph.sizes or graph.defaults or like.sizes or like.defaults)
    sources = like.inputs if is_traced and len(like.inputs) == len(graph.inputs) else graph.inputs
    written: dict[str, str] = {}
    for name, source in zip(graph.inputs, sources, strict=True):
        written[name] = identifier(stem(source), {"self", "_", "unused", *written.values()})
    return written


def _renamed(graph: Graph, new: Mapping[str, str]) -> Graph:
    inputs = {stem(name): new[name] for name in graph.inputs}
    tables = {
        field: {inputs[name]: value for name, value in getattr(graph, field).items() if name in inputs}
        for field in ("defaults", "fixed", "sizes")
    }
    graph = substitute(graph, lambda leaf: Ref(new[leaf.name]) if isinstance(leaf, Ref) else leaf, new.__getitem__)
    return graph.replace(**tables)


def _can_share(first: Variant, second: Variant) -> bool:
    """Whether one method can stand for two calls of a module: they do the same, or an argument tells which it is."""
    if first.graph.inputs != second.graph.inputs:
        return False
    own, other = first.graph.fixed, second.graph.fixed
    differ = any(own[name] != other[name] and isinstance(own[name], int | str) for name in own.keys() & other.keys())
    return first.code == second.code or differ


def method_of(
    name: str, variants: Sequence[Variant], statements: list[ast.stmt], read: set[str], fewest: int, part: Part | None
) -> tuple[ast.FunctionDef, list[Signature]]:
    """The method, and its signature for each variant.

    Args:
      name: that of the method.
      variants: the graphs that it stands for.
      statements: its code.
      read: the inputs that the code reads.
      fewest: how many arguments a caller of the converted module gives by position.
      part: the module, if it is the top one. That keeps all its parameters, since its callers are not known.
    """
    order = list(dict.fromkeys(written for variant in variants for written in variant.graph.inputs))
    defaults: dict[str, Argument] = {}
    for variant in reversed(variants):
        defaults |= dict.fromkeys(set(order) - set(variant.graph.inputs) - defaults.keys())
        defaults |= variant.graph.defaults
    for each in order:
        if each in read and not is_constant(defaults.get(each)):
            fill = assign(ast.Name(each), _tensor_default(defaults[each]))
            statements = [ast.If(code("x is None", x=ast.Name(each)), [fill], []), *statements]

    needed = [position + 1 for position, each in enumerate(order) if each in read or each not in defaults]
    kept = order if part else order[: max([fewest, *needed])]
    first_default = next((position for position, each in enumerate(kept) if each in defaults), len(kept))
    defaults = {each: defaults.get(each) if is_constant(defaults.get(each)) else None for each in kept[first_default:]}
    definition = function(name, ["self", *kept], statements, list(map(_plain, defaults.values())))
    if len(kept) < len(order):
        definition.args.kwarg = ast.arg("unused")
    if part is not None and name == CALL:
        _bind_as_the_source(definition, part, variants[0])

    signatures = []
    for variant in variants:
        own = {written: stem(name) for name, written in variant.inputs.items()}
        inputs = tuple(own.get(written, written) for written in kept)
        signatures.append(Signature(name, inputs, tuple(kept), defaults, frozenset(read)))
    return definition, signatures


def _tensor_default(value: Argument) -> Any:
    if isinstance(value, Literal):
        return code("np.array(values, dtype)", values=value.values, dtype=dtype_symbol(value.dtype))
    if isinstance(value, Member) and len(value.path) == 1:
        return code("variable[...]", variable=attribute(code("self"), value.path[0]))
    raise Unwritable("it has a default of an argument that is neither a constant nor a tensor of its own")


def _plain(value: Argument) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple | Items) else value


def _bind_as_the_source(definition: ast.FunctionDef, part: Part, variant: Variant) -> None:
    """The source has parameters that the conversion left out. Those after such a gap can only be passed by name."""
    source = source_of(part.module)
    if source is None or not source.signature.parameters:
        return
    pairs = zip(variant.inputs, source.signature.parameters, strict=False)
    count = 1 + next((at for at, (own, theirs) in enumerate(pairs) if own != theirs), len(source.signature.parameters))
    arguments = definition.args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    arguments.args, arguments.kwonlyargs = arguments.args[:count], arguments.args[count:]
    arguments.defaults, arguments.kw_defaults = list(filter(None, defaults[:count])), defaults[count:]
