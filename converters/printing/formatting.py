"""From the classes to the text of a file: its imports, and its layout by ruff."""

import ast
import builtins
import collections
import math
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from converters.printing.code.blocks import as_choice
from converters.printing.syntax import (
    LOWEST,
    OWN,
    Global,
    assign,
    code,
    function,
    identifier,
    is_number,
    mapped,
    nodes_in,
    statement,
)

LINE_LENGTH = 120
_ALIASES = {"jax.numpy": "jnp", "numpy": "np"}
_ITEM = re.compile(r"( +)[^\s)\]}#][^#]*,")
_HELPERS = {
    "rotate_half": ("half = x.shape[-1] // 2", "return jnp.concatenate([-x[..., half:], x[..., :half]], axis=-1)"),
}
"""The functions of `x` that a file defines for itself if it needs them."""


def as_text(definitions: list[Any]) -> str:
    definitions = mapped([*_helpers(definitions), *definitions], _plain_number)
    names = _global_names(definitions)

    def rename(node: ast.AST) -> Any:
        return ast.Name(names[_global_of(node)]) if isinstance(node, ast.Name) and ":" in node.id else None

    statements = _shortened(mapped(mapped(definitions, rename), _without_parentheses), 0)
    text = *_imports(names), ast.unparse(ast.Module(statements, []))
    return _packed(_formatted("\n\n".join(filter(None, text)) + "\n"))


def _helpers(definitions: list[Any]) -> Iterator[ast.FunctionDef]:
    used = {node.id for node in nodes_in(definitions) if isinstance(node, ast.Name)}
    for name, templates in _HELPERS.items():
        if Global(OWN, name).node.id in used:
            names = {name: ast.Name(name) for name in ("x", "half")}
            yield function(name, ["x"], [statement(template, **names) for template in templates])


def _without_parentheses(node: ast.AST) -> Any:
    """`ast.unparse` puts needless ones around tuples, negative exponents, and a generator in a call."""
    match node:
        case ast.Return(ast.Tuple([_, _, *_]) as values):
            return ast.Return(_bare(values))
        case ast.Assign([ast.Tuple() as target], ast.Tuple([_, _, *_]) as values):
            return assign(target, _bare(values))
        case ast.Call(callee, [ast.GeneratorExp() as generator], []):
            return ast.Call(callee, [_bare(generator)], [])
        case ast.BinOp(base, ast.Pow(), ast.UnaryOp(ast.USub(), ast.Constant()) as exponent):
            return ast.BinOp(base, ast.Pow(), ast.Name(ast.unparse(exponent)))
    return None


def _bare(node: ast.AST) -> ast.Name:
    return ast.Name(ast.unparse(mapped(node, _without_parentheses))[1:-1])


def _plain_number(node: ast.AST) -> Any:
    """`ast.unparse` would write a negative number without the parentheses that it may need."""
    if not is_number(node):
        return None
    value = node.value  # type: ignore[attr-defined]
    if isinstance(value, float) and not math.isfinite(value):
        return code("jnp.nan" if math.isnan(value) else "jnp.inf" if value > 0 else "-jnp.inf")
    if value in LOWEST and isinstance(value, float):
        return code(f"jnp.finfo(jnp.{LOWEST[value]}).min")
    return ast.UnaryOp(ast.USub(), ast.Constant(-value)) if math.copysign(1, value) < 0 else node


def _global_of(node: Any) -> Global:
    return Global(*node.id.split(":"))


def _functions(definitions: list[Any]) -> Iterator[ast.AST]:
    for definition in definitions:
        yield from [*definition.bases, *definition.body] if isinstance(definition, ast.ClassDef) else [definition]


def _global_names(definitions: list[Any]) -> dict[Global, str]:
    """An import gets another name if a class has its own, or a function that uses it has an argument so named."""
    hidden = collections.defaultdict[Global, set[str]](set)
    for part in _functions(definitions):
        nodes = list(nodes_in(part))
        own = {node.arg for node in nodes if isinstance(node, ast.arg)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and ":" not in node.id}
        for node in nodes:
            if isinstance(node, ast.Name) and ":" in node.id:
                hidden[_global_of(node)] |= own

    names: dict[Global, str] = {}
    for definition in definitions:
        key = Global(OWN, definition.name)
        definition.name = names[key] = identifier(definition.name, hidden[key] | set(names.values()))
    for each in sorted(hidden.keys() - names.keys(), key=lambda each: (each.module != "builtins", each)):
        usual = each.name or _ALIASES.get(each.module, each.module)
        taken = hidden[each] | set(names.values()) | (set() if each.module == "builtins" else set(dir(builtins)))
        names[each] = (
            usual if usual not in taken and usual == identifier(usual) else identifier(f"{usual.strip('_')}_", taken)
        )
    return names


def _imports(names: dict[Global, str]) -> Iterator[str]:
    """In the order of isort: first the standard library, and in each group the plain imports."""
    needed = {each: name for each, name in names.items() if each.module != OWN and each != Global("builtins", name)}
    for is_standard in (True, False):
        group = {each: name for each, name in needed.items() if (each.module in sys.stdlib_module_names) == is_standard}
        lines = [
            f"import {each.module}{_alias(each.module, name)}" for each, name in sorted(group.items()) if not each.name
        ]
        for module in sorted({each.module for each in group if each.name}):
            members = sorted((each.name for each in group if each.module == module and each.name), key=_isort_key)
            aliases = {member: _alias(member, group[Global(module, member)]) for member in members}
            rows = [[member + alias] for member, alias in aliases.items() if alias]
            rows += filter(None, [[member for member, alias in aliases.items() if not alias]])
            lines += [
                f"from {module} import {', '.join(row)}" for row in sorted(rows, key=lambda row: _isort_key(row[0]))
            ]
        yield "\n".join(lines)


def _isort_key(name: str) -> tuple:
    return not (len(name) > 1 and name.isupper()), not name[0].isupper(), name.lower()


def _alias(name: str, written: str) -> str:
    return "" if name == written else f" as {written}"


def _shortened(statements: list[Any], depth: int) -> list[Any]:
    """The forms of `if` that linters ask for."""
    result = []
    for each in statements:
        for field in ("body", "orelse"):
            if isinstance(getattr(each, field, None), list):
                setattr(each, field, _shortened(getattr(each, field), depth + 1))
        match each:
            case ast.If(test, [ast.If(inner, body, [])], []):
                each = ast.If(ast.BoolOp(ast.And(), [test, inner]), body, [])
            case ast.If(_, [ast.Assign([target])]) if value := as_choice(each):
                choice = assign(target, value)
                each = choice if 4 * depth + len(ast.unparse(choice)) <= LINE_LENGTH + 2 else each
        result.append(each)
    return result


def _packed(text: str) -> str:
    """Fills the lines of a long list of arguments, which ruff writes one below the other."""
    lines = text.split("\n")
    statements = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt))
    for node in sorted(statements, key=lambda node: -node.lineno):
        if isinstance(node, ast.ImportFrom) or (hasattr(node, "body") and not isinstance(node, ast.FunctionDef)):
            continue
        start, end = node.lineno - 1, node.end_lineno or 0
        if isinstance(node, ast.FunctionDef):
            end = next(at for at in range(start, end) if lines[at].endswith(":")) + 1
        rows = lines[start : start + 1]
        for line in lines[start + 1 : end]:
            joined = f"{rows[-1]} {line.lstrip()}"
            items = [_ITEM.fullmatch(each) for each in (rows[-1], line)]
            if items[0] and items[1] and items[0][1] == items[1][1] and len(joined) <= LINE_LENGTH:
                rows[-1] = joined
            else:
                rows.append(line)
        if len(rows) + 2 < end - start:
            lines[start:end] = [*rows[:-1], f"{rows[-1]}  # fmt: skip"]
    return "\n".join(line + "  # noqa: E501" * (len(line.partition("  # fmt")[0]) > LINE_LENGTH) for line in lines)


def _formatted(text: str) -> str:
    try:
        from ruff.__main__ import find_ruff_bin
    except ModuleNotFoundError:  # it was installed without its dependencies, and the code runs just as well
        return text
    command = [find_ruff_bin(), "format", "--isolated", "--no-cache", "--line-length", str(LINE_LENGTH), "-"]
    return subprocess.run(command, input=text, capture_output=True, check=True, encoding="utf-8").stdout
