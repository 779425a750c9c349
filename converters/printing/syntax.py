"""Builds Python's syntax trees.

A template is always our own text. Whatever comes from a model enters a tree as a constant, or as a name that
`identifier` has made safe, so it can never become code.
"""

import ast
import copy
import functools
import keyword
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from converters.common.errors import ConversionError, printable
from converters.ops.rounding import WeightRounding

LONGEST_EXPRESSION = 96
"""A value that would make an expression longer than this gets a name."""


ANY: Any = type("Any", (), {"__repr__": lambda self: "ANY"})()
"""The value of a constant for a module that does not use it."""


LOWEST = {float(jnp.finfo(dtype).min): dtype for dtype in ("float16", "bfloat16", "float32", "float64")}


class Unwritable(ConversionError):
    """The message says what cannot be written. Whoever knows the module adds its path."""


class Global(NamedTuple):
    """Something that the written file imports. Without a `name` it is the module itself."""

    module: str
    name: str = ""

    @property
    def node(self) -> ast.Name:
        """`formatting.py` gives it its final name."""
        return ast.Name(f"{self.module}:{self.name}")


OWN = "own"
"""The module of a `Global` that the file itself defines."""
FUNCTIONAL, LAYERS = "converters.functional", "converters.layers"
_PREFIXES = {"F": FUNCTIONAL, "L": LAYERS, "H": OWN}
_IMPORTED = {
    **{name: Global(name) for name in ("converters", "fusedops", "itertools", "jax", "math")},
    "jnp": Global("jax.numpy"),
    "np": Global("numpy"),
    "nnx": Global("flax", "nnx"),
    "partial": Global("functools", "partial"),
}
_LOCAL = ("self", "rngs", "i", "_", "__file__")


class Symbol(NamedTuple):
    """A constant that is written as a template, such as a function or a dtype."""

    template: str


def mapped(node: Any, change: Callable[[ast.AST], Any]) -> Any:
    """A copy of a tree. `change` returns a replacement for a node, or None to go into it. A list is spliced in."""
    if isinstance(node, list):
        items = (mapped(item, change) for item in node)
        return [inner for item in items for inner in (item if isinstance(item, list) else [item])]
    if not isinstance(node, ast.AST):
        return node
    if (new := change(node)) is not None:
        return new
    if isinstance(node, ast.Constant):
        return node
    fields: dict[str, Any] = {name: mapped(value, change) for name, value in ast.iter_fields(node)}
    position = {"lineno": 0} if isinstance(node, ast.stmt) else {}  # `ast.unparse` reads that of a statement
    return type(node)(**fields, **position)


def nodes_in(node: Any) -> Iterator[ast.AST]:
    """In the order in which `mapped` meets them."""
    for item in node if isinstance(node, list) else [node]:
        yield item
        yield from nodes_in(list(ast.iter_child_nodes(item)))


@functools.cache
def _parsed(template: str) -> ast.stmt:
    return ast.parse(template).body[0]


def statement(template: str, /, **values: Any) -> Any:
    """The template with `values` for its names. `F.name` is an operator, `L.name` a layer, and `H.name` a helper."""

    def change(node: ast.AST) -> Any:
        match node:
            case ast.Attribute(ast.Name(prefix), name) if prefix in _PREFIXES:
                return Global(_PREFIXES[prefix], name).node
            case ast.Name(name) if name in values:
                value = values[name]
                return list(map(literal, value)) if isinstance(value, list) else literal(value)
            case ast.Name(name) if name not in _LOCAL:
                return _IMPORTED.get(name, Global("builtins", name)).node
        return None

    return mapped(_parsed(template), change)


def code(template: str, /, **values: Any) -> Any:
    """As `statement`, for an expression."""
    return statement(template, **values).value


def literal(value: Any) -> Any:
    if isinstance(value, ast.AST):
        return value
    if isinstance(value, Symbol):
        return code(value.template)
    if isinstance(value, tuple | list):
        return (ast.List if isinstance(value, list) else ast.Tuple)(list(map(literal, value)))
    if isinstance(value, np.generic):
        return literal(value.item())
    if isinstance(value, WeightRounding):
        given = {name: own for name, own in vars(value).items() if own != getattr(WeightRounding, name, None)}
        return call(Symbol("F.WeightRounding"), **given)
    if value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes):
        return ast.Constant(value)
    raise Unwritable(f"it has a constant of the type {type(value).__name__}")


def size_literal(node: Any, role: str) -> Any:
    """Marks the integers in a tree as sizes, which `parameters.py` may then name."""

    def change(inner: ast.AST) -> Any:
        if not (isinstance(inner, ast.Constant) and type(inner.value) is int):
            return None if isinstance(inner, ast.Tuple | ast.List | ast.Slice) else inner
        marked = copy.copy(inner)
        marked.role = role  # type: ignore[attr-defined]
        return marked

    return mapped(node, change)


def dtype_symbol(name: str) -> Symbol:
    """Python's `int` and `float` stand for 64 bits if JAX has them, as the source's do."""
    name = np.dtype(name).name
    return Symbol(
        {"int64": "int", "float64": "float", "complex128": "complex", "bool": "bool"}.get(name, f"jnp.{name}")
    )


def call(function: Any, /, *args: Any, **keywords: Any) -> ast.Call:
    plain = [ast.keyword(name, literal(value)) for name, value in keywords.items()]
    if not all(map(is_identifier, keywords)):
        plain = [ast.keyword(None, ast.Dict(list(map(literal, keywords)), list(map(literal, keywords.values()))))]
    return ast.Call(literal(function), list(map(literal, args)), plain)


def assign(target: ast.expr, value: ast.expr) -> ast.Assign:
    return ast.Assign([target], value, lineno=0)


def function(name: str, parameters: list[str], body: list[ast.stmt], defaults: Collection[Any] = ()) -> ast.FunctionDef:
    definition = statement("def f(): pass")
    definition.name, definition.body = name, body or definition.body
    definition.args.args = [ast.arg(parameter) for parameter in parameters]
    definition.args.defaults = list(map(literal, defaults))
    return definition


def is_identifier(name: str) -> bool:
    """Python changes some other names: it normalises Unicode, and prefixes those with two underscores in a class."""
    is_stable = unicodedata.normalize("NFKC", name) == name and not name.startswith("__")
    return is_stable and name.isidentifier() and not keyword.iskeyword(name)


def identifier(name: str, taken: Collection[str] = (), otherwise: str = "x") -> str:
    """A name like this one that Python accepts, and that is not taken."""
    base = name if is_identifier(name) else re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:60] or otherwise
    base = f"{otherwise}_{base}" if base[0].isdigit() else base
    base = f"{base}_" if keyword.iskeyword(base) or base in ("l", "I", "O") else base
    numbered = (f"{base}{number}" if base[0].isupper() else f"{base}_{number}" for number in range(2, len(taken) + 3))
    return next(candidate for candidate in (base, *numbered) if candidate not in taken)


def attribute(owner: ast.expr, name: str) -> ast.expr:
    return ast.Attribute(owner, name) if is_identifier(name) else code("getattr(owner, name)", owner=owner, name=name)


def assign_attribute(owner: ast.expr, name: str, value: ast.expr) -> ast.stmt:
    if is_identifier(name):
        return assign(ast.Attribute(owner, name), value)
    return statement("setattr(owner, name, value)", owner=owner, name=name, value=value)


def negated(condition: ast.expr) -> ast.expr:
    opposites = {ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.In: ast.NotIn}
    match condition:
        case ast.UnaryOp(ast.Not(), inner):
            return inner
        case ast.Compare(left, [relation], right) if type(relation) in opposites:
            return ast.Compare(left, [opposites[type(relation)]()], right)
    return ast.UnaryOp(ast.Not(), condition)


def is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def width(node: ast.AST) -> int:
    """About how long it will be, once its values have names."""
    text = ast.unparse(mapped(node, lambda inner: ast.Name("###") if is_number(inner) else None))
    return len(re.sub(r"%[\w.]*\d", "x" * 10, re.sub(r"[\w.]+:(?=\w)|(?<=\w):", "", text)))


def refusal(path: tuple[str, ...], reason: Any) -> ConversionError:
    place = f"`{'.'.join(path)}`" if path else "The model"
    return ConversionError(printable(f"{place} cannot be written as Flax source: {reason}. Nothing was written."))
