"""How an exported graph is called: the nesting of its inputs and outputs, and the inputs that it holds for."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from converters.common.errors import ConversionError
from converters.formats import python_source
from converters.graph.builder import Builder
from converters.graph.nodes import Argument, Graph, Items, Ref
from converters.graph.units import Shape

Json = dict[str, Any]

CONDITIONS = "fusedops_conditions"
"""The key under which the capture of a live module adds guards to a program: the code of each, and maybe advice.

In that code, `T['name']` is the input tensor that has this name in the graph.
"""

GAUSSIAN = "fusedops.Gaussian"
"""The type that the capture of a live module gives a normal distribution among the outputs."""

OWN_CODE_FOR_SIZE = (
    "The source's code treats that size apart, which `torch.export` does not record. Convert the module again for it, "
    "with an example of that size and `dynamic_shapes={}`, or convert the result of `torch.jit.script`."
)

_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")
_LABEL = re.compile(r"\b[LT]\['(\w+)'\]")
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "remainder",
    ast.Pow: "pow", ast.USub: "neg", ast.Not: "__not__", ast.And: "all", ast.Or: "any",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_FUNCTIONS = {
    **{name: name for name in ("min", "max", "abs", "int", "float", "round")},
    **{f"math.{name}": name for name in ("floor", "ceil", "trunc", "sqrt")},
    **{f"torch.sym_{name}": name for name in ("min", "max", "int", "float")},
    "torch._sym_sqrt": "sqrt",
}


def _keys(spec: Json, module: Json) -> Sequence[int | str]:
    """What indexes the children of a container: positions, or names."""
    if spec["type"] == "collections.namedtuple":
        return module["treespec_namedtuple_fields"][spec["context"]]["field_names"]
    count, context = len(spec["children_spec"]), None
    with contextlib.suppress(ValueError, TypeError):
        context = json.loads(spec["context"])
    if isinstance(context, list) and context and isinstance(context[0], list):  # a dataclass also lists its Nones
        context = context[0]
    return context if isinstance(context, list) and len(context) == count else range(count)


def leaf_places(spec: Json, module: Json) -> Iterator[tuple]:
    """The keys that lead to each leaf of a nest."""
    if spec["type"] is None:
        yield ()
        return
    for key, child in zip(_keys(spec, module), spec["children_spec"], strict=True):
        yield from ((key, *place) for place in leaf_places(child, module))


def nest_outputs(b: Builder, spec: Json, outputs: Sequence[Argument], module: Json) -> Argument:
    remaining = iter(outputs)

    def nest(spec: Json) -> Argument:
        if spec["type"] is None:
            return next(remaining)
        keys, children = _keys(spec, module), tuple(map(nest, spec["children_spec"]))
        if spec["type"] == "collections.namedtuple" or spec["type"].startswith("torch.return_types"):
            is_named = not isinstance(keys, range)
            return b.named_tuple(spec["context"].rpartition(".")[2], tuple(keys), children) if is_named else children
        if isinstance(keys, range):
            return Items(children) if spec["type"] == "builtins.list" else children
        is_dict = spec["type"] in ("builtins.dict", "collections.OrderedDict")
        record = b.emit("dict" if is_dict else "fields", tuple(zip(keys, children, strict=True)))
        return b.gaussian(record) if spec["type"] == GAUSSIAN else record

    return nest(spec)


def admit_inputs(call: Json, given: Sequence[Argument], shapes: Mapping[str, Shape], program: Json) -> Graph:
    """The start of `forward`. It unpacks its inputs into `given`, and refuses those that the graph is wrong for."""
    module, b, remaining = program["graph_module"], Builder(), iter(given)
    positional, named = json.loads(call["in_spec"])[1]["children_spec"]
    specs = [*positional["children_spec"], *named["children_spec"]]
    stated = (call.get("forward_arg_names") or [])[: len(positional["children_spec"])]
    stated += [f"arg{index}" for index in range(len(stated), len(positional["children_spec"]))]
    parameters = [*stated, *map(str, _keys(named, module))]
    if len(set(parameters)) != len(specs):
        raise ConversionError(f"its inputs {parameters} do not have a name each")

    def leaves(spec: Json, value: Ref, label: str) -> Iterator[tuple[Ref, str]]:
        if spec["type"] is None:
            yield value, label
            return
        keys = range(len(spec["children_spec"])) if spec["type"] == "collections.namedtuple" else _keys(spec, module)
        b.check_constant(f"len({label})", b.len(value), len(keys))
        for key, child in zip(keys, spec["children_spec"], strict=True):
            yield from leaves(child, b.getitem(value, key), f"{label}[{key!r}]")

    # An input's own name may be that of another value in the graph, such as `x` of its first item.
    taken = {*shapes} - {leaf.name for leaf in given if isinstance(leaf, Ref)}
    defaults, tensors = dict[str, Any](), dict[str, Any]()
    inputs = [f"{name}_" if name in taken else name for name in parameters]
    for name, spec in zip(inputs, specs, strict=True):
        for value, label in leaves(spec, Ref(name), name):
            if not isinstance(leaf := next(remaining), Ref):
                b.check_constant(label, value, leaf)
                defaults |= {name: leaf} if spec["type"] is None else {}
                continue
            if leaf != value:
                b.identity(value, into=leaf.name)
            if leaf.name in shapes:
                tensors[label] = leaf

    expected = tuple(tuple(_expected(size) for size in shapes[leaf.name]) for leaf in tensors.values())
    # The exporter takes every size to be 2 or more, and yet its programs accept 0 and 1.
    limits = ((name, r["min_val"] or 0, r["max_val"]) for name, r in program["range_constraints"].items())
    ranges = tuple((name, least if least > 2 else 0, most) for name, least, most in limits)
    b.check_sizes(tuple(tensors), tuple(tensors.values()), expected, ranges)
    renamed = dict(zip(parameters, inputs, strict=True))
    for code in program.get("guards_code", ()):
        _guard(b, code, renamed, _LABEL.sub(r"\1", code))
    labels = {leaf.name: label for label, leaf in tensors.items()}
    for code, *advice in program.get(CONDITIONS, ()):
        _guard(b, code, renamed, _LABEL.sub(lambda found: labels[found[1]], code), *advice)
    return Graph(tuple(inputs), tuple(b.nodes), None, defaults)


def _expected(size: int | str | None) -> int | str | None:
    """A number or a symbol. A formula is left to the guards."""
    return size if not isinstance(size, str) else found[1] if (found := _SYMBOL.fullmatch(size)) else None


def _guard(outer: Builder, code: str, inputs: Mapping[str, str], text: str, *advice: str) -> None:
    """Checks a condition on the inputs' sizes. Those on anything else, such as strides, mean nothing here."""
    b = Builder()

    def visit(node: ast.expr) -> Argument:
        match node:
            case ast.Constant(int() | float() | str() as value):
                return value
            case ast.Subscript(ast.Name("T"), ast.Constant(str(name))):
                return Ref(name)
            case ast.Subscript(ast.Name("L"), ast.Constant(str(name))):
                return Ref(inputs[name])
            case ast.Subscript(ast.Subscript(ast.Name("L"), ast.Constant(name)), ast.Constant(key)) if (
                name not in inputs
            ):
                return Ref(inputs[f"{name!s}_{key}" if isinstance(key, int) else str(key)])  # in `*args` or `**kwargs`
            case ast.Subscript(value, index):
                return b.getitem(visit(value), visit(index))
            case ast.Call(ast.Attribute(tensor, "size"), []):
                return b.size(visit(tensor))
            case ast.Call(function, args):
                return b.emit(_FUNCTIONS[ast.unparse(function)], *map(visit, args))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return b.emit(_OPERATORS[type(op)], visit(left), visit(right))
            case ast.UnaryOp(op, operand):
                return b.emit(_OPERATORS[type(op)], visit(operand))
            case ast.BoolOp(op, values):
                return b.emit(_OPERATORS[type(op)], Items(map(visit, values)))
        raise KeyError(node)

    with contextlib.suppress(KeyError):
        holds = visit(python_source.parse_expression(code))
        outer.nodes += b.nodes
        outer.check_guard(holds, text.replace(".size()", ".shape"), *advice)
