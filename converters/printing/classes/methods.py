"""The code and the signatures of a module's methods."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

from converters.graph.dataflow import is_constant
from converters.graph.nodes import Argument, Graph, Items, Literal, reads, stem
from converters.graph.variables import Member
from converters.model.interface import source_of
from converters.model.runtime.signature import FORWARD
from converters.printing.classes.merging import Variant
from converters.printing.code.blocks import tidied
from converters.printing.code.calls import Signature, with_shorter_calls
from converters.printing.code.naming import with_names
from converters.printing.code.statements import Body
from converters.printing.lowering.methods import Key, Lowering
from converters.printing.lowering.pruning import pruned
from converters.printing.parts import Part
from converters.printing.syntax import Unwritable, assign, attribute, code, dtype_symbol, function, identifier, nodes_in

CALL = "__call__"


def written_inputs(graph: Graph, like: Graph) -> dict[str, str]:
    """A trace names the inputs of equal modules differently, so those of `like` are used."""
    is_traced = not (graph.sizes or graph.defaults or like.sizes or like.defaults)
    sources = like.inputs if is_traced and len(like.inputs) == len(graph.inputs) else graph.inputs
    written: dict[str, str] = {}
    for name, source in zip(graph.inputs, sources, strict=True):
        written[name] = identifier(stem(source), {"self", "_", "unused", *written.values()})
    return written


def variants_of(
    lowering: Lowering, part: Part, like: Part, signatures: Mapping[Key, Signature]
) -> dict[str, dict[str, Variant]]:
    """By the name of each written method, the graphs that it stands for."""
    methods: dict[str, dict[str, Variant]] = {}
    for name in () if part.container else part.graphs:
        graph, types, _ = lowering.lowered[part, name]
        graph = pruned(with_shorter_calls(graph, lowering.tree, part, signatures))
        model = like.graphs.get("forward" if FORWARD.fullmatch(name) else name, graph)
        parameters = written_inputs(graph, model)
        body = Body(lowering.tree, part, graph, types, signatures, lowering.has_state)
        variant = Variant(0, graph, parameters, tidied(with_names(body, body.write(), parameters)))

        others = methods.get(CALL, {}).values()
        if FORWARD.fullmatch(name) and all(_can_share(variant, other) for other in others):
            methods.setdefault(CALL, {})[name] = variant
        else:
            methods[identifier(name, {*dir(nnx.Module), *part.members, *methods, "set_view"})] = {name: variant}
    calls = methods.get(CALL, {}).values()
    for variant in calls:
        variant.is_exact = not all(_is_same(variant, other) for other in calls)
    return methods


def _is_same(first: Variant, second: Variant) -> bool:
    return list(map(ast.dump, first.statements)) == list(map(ast.dump, second.statements))


def _can_share(first: Variant, second: Variant) -> bool:
    """Whether one method can stand for two calls of a module: they do the same, or an argument tells which it is."""
    if list(first.parameters.values()) != list(second.parameters.values()):
        return False
    own, other = first.graph.fixed, second.graph.fixed
    differ = any(own[name] != other[name] and isinstance(own[name], int | str) for name in own.keys() & other.keys())
    return _is_same(first, second) or differ


def method_of(
    name: str, variants: Sequence[Variant], statements: list[ast.stmt], fewest: int, part: Part | None
) -> tuple[ast.FunctionDef, list[Signature]]:
    """The method, and its signature for each variant.

    Args:
      name: that of the method.
      variants: the graphs that it stands for.
      statements: its code.
      fewest: how many arguments a caller of the converted module gives by position.
      part: the module, if it is the top one. That keeps all its parameters, since its callers are not known.
    """
    order = list(dict.fromkeys(written for variant in variants for written in variant.parameters.values()))
    read = {node.id for node in nodes_in(statements) if isinstance(node, ast.Name)}
    read = {written for written in order if written in read and _is_input(written, variants, statements)}
    defaults: dict[str, Argument] = {}
    for variant in reversed(variants):
        defaults |= dict.fromkeys(set(order) - set(variant.parameters.values()) - defaults.keys())
        defaults |= {
            written: variant.graph.defaults[stem(own)]
            for own, written in variant.parameters.items()
            if stem(own) in variant.graph.defaults
        }
    for each in order:
        if each in read and not is_constant(defaults.get(each)):
            fill = assign(ast.Name(each), _tensor_default(defaults[each]))
            statements = [ast.If(code("x is None", x=ast.Name(each)), [fill], []), *statements]

    count = max(
        [fewest, *(position + 1 for position, each in enumerate(order) if each in read or each not in defaults)]
    )
    kept = order if part else order[:count]
    first_default = next((position for position, each in enumerate(kept) if each in defaults), len(kept))
    defaults = {each: defaults.get(each) if is_constant(defaults.get(each)) else None for each in kept[first_default:]}
    definition = function(name, ["self", *kept], statements, list(map(_plain, defaults.values())))
    if len(kept) < len(order):
        definition.args.kwarg = ast.arg("unused")
    if part is not None and name == CALL:
        _bind_as_the_source(definition, part, variants[0])
    if (precision := _precision_of(part)) is not None:
        definition.decorator_list = [code("jax.default_matmul_precision(precision)", precision=precision)]

    signatures = []
    for variant in variants:
        own = {written: name for name, written in variant.parameters.items()}
        parameters = tuple((own.get(written, written), written) for written in kept)
        by_input = {own.get(written, written): value for written, value in defaults.items()}
        signatures.append(Signature(name, parameters, by_input, frozenset(own.get(each, each) for each in read)))
    return definition, signatures


def _tensor_default(value: Argument) -> Any:
    if isinstance(value, Literal):
        return code("np.array(values, dtype)", values=value.values, dtype=dtype_symbol(value.dtype))
    if isinstance(value, Member) and len(value.path) == 1:
        return code("variable[...]", variable=attribute(code("self"), value.path[0]))
    raise Unwritable("it has a default of an argument that is neither a constant nor a tensor of its own")


def _is_input(name: str, variants: Sequence[Variant], statements: list[ast.stmt]) -> bool:
    """Whether code reads the argument itself, and not only a value that has taken over its name."""
    is_read = any(variant.parameters.get(own) == name for variant in variants for own in reads(variant.graph))
    tests = [node.test for node in nodes_in(statements) if isinstance(node, ast.If)]
    return is_read or any(isinstance(node, ast.Name) and node.id == name for node in nodes_in(tests))


def _precision_of(part: Part | None) -> str | None:
    precision = part.module.precision if part else None
    return None if precision is None else str(getattr(precision, "name", precision)).lower()


def _plain(value: Argument) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple | Items) else value


def _bind_as_the_source(definition: ast.FunctionDef, part: Part, variant: Variant) -> None:
    """The source has parameters that the conversion left out. Those after such a gap can only be passed by name."""
    source = source_of(part.module)
    if source is None or not source.signature.parameters:
        return
    pairs = zip(variant.graph.inputs, source.signature.parameters, strict=False)
    count = 1 + next((at for at, (own, theirs) in enumerate(pairs) if own != theirs), len(source.signature.parameters))
    arguments = definition.args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    arguments.args, arguments.kwonlyargs = arguments.args[:count], arguments.args[count:]
    arguments.defaults, arguments.kw_defaults = list(filter(None, defaults[:count])), defaults[count:]
