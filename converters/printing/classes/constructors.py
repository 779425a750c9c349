"""Joins the specs that the modules of a class have for one member into one expression."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from converters.printing.classes.parameters import Parameters, Use, known_of, varies
from converters.printing.classes.specs import SIZES, Build, Code, Constant, Layers, Spec
from converters.printing.parts import SEQUENTIAL
from converters.printing.syntax import ANY, Global, Symbol, call, code, literal, negated

_FEWEST_IN_A_LOOP = 3
"""Fewer layers than this are written one by one, unless they are the equal blocks of a stack."""


_ABSENT = Constant(..., hint="absent")
"""In a list, the place of a layer that only other modules have."""


@dataclasses.dataclass(frozen=True)
class _Series:
    """An argument of the layers in a list, with its value for each."""

    constant: Constant
    values: tuple


@dataclasses.dataclass(frozen=True)
class _Repeated:
    container: str
    channels_first: bool
    item: Any
    count: int


def _form(spec: Any) -> Any:
    """Specs of the same form differ only in their constants."""
    match spec:
        case Build(function, arguments):
            return function, tuple((name, _form(argument)) for name, argument in arguments.items())
        case Code(template, parts, is_loose):
            return is_loose or template, template.partition("(")[0], tuple(map(_form, parts.values()))
        case Layers(container, items, _, channels_first):
            return container, channels_first, tuple(items)
        case _Repeated(container, channels_first, item):
            return container, channels_first, _form(item), "repeated"
        case tuple():
            return tuple(map(_form, spec))
    return "constant"


def _across(items: Sequence[Any]) -> Any:
    """One spec for several of the same form, with a `_Series` for each constant."""
    match first := items[0]:
        case Build(_, arguments):
            joined = {name: _across([item.arguments[name] for item in items]) for name in arguments}
            return dataclasses.replace(first, arguments=joined)
        case Code(_, parts):
            return dataclasses.replace(first, parts={name: _across([x.parts[name] for x in items]) for name in parts})
        case tuple():
            return tuple(map(_across, zip(*items, strict=True)))
    return _Series(first, tuple(item.value for item in items))


def _is_uniform(spec: Any) -> bool:
    if not isinstance(spec, Layers) or not spec.is_numbered or not spec.items:
        return False
    items = list(spec.items.values())
    return isinstance(items[0], Build | Code) and len(set(map(_form, items))) == 1 and "Layers" not in repr(items[0])


def _of_one_length(specs: Sequence[Any]) -> list[Any] | None:
    """The lists with `_ABSENT` in their gaps, if each is the longest without some layers."""
    lists = known_of(tuple(specs))
    if not all(isinstance(spec, Layers) and spec.is_numbered for spec in lists):
        return None
    longest, filled = max(lists, key=lambda spec: len(spec.items)), {}
    for spec in lists:
        own, items = list(spec.items.values()), {}
        for name, layer in longest.items.items():
            items[name] = own.pop(0) if own and _form(own[0]) == _form(layer) else _ABSENT
        filled[id(spec)] = dataclasses.replace(spec, items=items)
        if own or _form(filled[id(spec)]) != _form(longest):
            return None
    return [filled.get(id(spec), spec) for spec in specs]


class Joiner:
    def __init__(self, parameters: Parameters, member: str) -> None:
        self.parameters, self.member = parameters, member
        self.reads_index = False

    def expression(self, specs: Sequence[Any]) -> Any:
        """`specs` has one for each module, or `ANY`."""
        specs = self._with_loops(specs)
        known = known_of(tuple(specs))
        forms = list(dict.fromkeys(map(_form, sorted(known, key=lambda spec: isinstance(spec, Constant)))))
        if len(forms) == 1:
            return self._of_one_form(known[0], specs)
        if (padded := _of_one_length(specs)) is not None:
            return self.expression(padded)
        chosen = tuple(spec if spec is ANY else _form(spec) == forms[0] for spec in specs)
        sides = [
            self.expression([s if flag is side else ANY for s, flag in zip(specs, chosen, strict=True)])
            for side in (True, False)
        ]
        test = self.parameters.flag(chosen, f"has_{self.member}")
        if _ABSENT in known:
            return ast.Starred(ast.IfExp(test, ast.List(sides[:1]), ast.List([])))
        return ast.IfExp(negated(test), *sides[::-1]) if isinstance(test, ast.UnaryOp) else ast.IfExp(test, *sides)

    def _with_loops(self, specs: Sequence[Any]) -> list[Any]:
        lists = [spec for spec in specs if isinstance(spec, Layers)]
        if not lists or not all(map(_is_uniform, lists)):
            return list(specs)
        lengths = {len(spec.items) for spec in lists}
        are_equal = all(len(set(map(repr, spec.items.values()))) == 1 for spec in lists)
        is_chain = lists[0].container == SEQUENTIAL
        if len(lengths) == 1 and max(lengths) < _FEWEST_IN_A_LOOP and (is_chain or not are_equal):
            return list(specs)
        return [
            _Repeated(spec.container, spec.channels_first, _across(list(spec.items.values())), len(spec.items))
            if isinstance(spec, Layers) else spec
            for spec in specs
        ]  # fmt: skip

    def _each(self, specs: Sequence[Any], take: Any) -> Any:
        return self.expression([spec if spec is ANY else take(spec) for spec in specs])

    def _constant(self, constant: Constant, values: Sequence[Any]) -> Any:
        if not known_of(tuple(values)):
            return None
        return self.parameters.expression(Use(tuple(values), constant, self.member))

    def _of_one_form(self, first: Spec, specs: Sequence[Any]) -> Any:
        match first:
            case Build():
                return self._build(first, specs)
            case Code(template, parts):
                return code(template, **{name: self._each(specs, lambda x, name=name: x.parts[name]) for name in parts})
            case Layers(container, items, is_numbered, channels_first):
                layers = [self._each(specs, lambda x, name=name: x.items[name]) for name in items]
                listed = ast.List(layers) if is_numbered else ast.Dict(list(map(literal, items)), layers)
                return _container(container, listed, channels_first)
            case _Repeated():
                return self._repeated(first, specs)
            case _Series():
                return self._series(first.constant, specs)
            case tuple():
                return ast.Tuple([self._each(specs, lambda x, at=at: x[at]) for at in range(len(first))])
        constant = next((spec for spec in known_of(tuple(specs)) if spec.value is not None), first)
        return self._constant(constant, [spec if spec is ANY else spec.value for spec in specs])

    def _build(self, first: Build, specs: Sequence[Any]) -> ast.Call:
        args: list[Any] = []
        keywords: dict[str, Any] = {}
        for position, name in enumerate(first.arguments):
            value = self._each(specs, lambda spec, name=name: spec.arguments[name])
            if value is None:
                continue
            is_default = name in first.defaults and ast.dump(value) == ast.dump(literal(first.defaults[name]))
            is_size = getattr(getattr(first.arguments[name], "constant", first.arguments[name]), "role", "") in SIZES
            if is_default and not (position == 0 and is_size and len(first.arguments) > 1):
                continue
            # A written class takes sizes by position, and whatever has the name of its parameter.
            is_clear = not isinstance(first.function, Global) or getattr(value, "id", "") == name or is_size
            if position == len(args) < first.positional and is_clear:
                args.append(value)
            else:
                keywords[name] = value
        if first.takes_rngs:
            keywords["rngs"] = code("rngs")
        return call(first.function.node if isinstance(first.function, Global) else first.function, *args, **keywords)

    def _repeated(self, first: _Repeated, specs: Sequence[Any]) -> Any:
        self.reads_index = False
        item = self._each(specs, lambda spec: spec.item)
        counts = tuple(spec if spec is ANY else spec.count for spec in specs)
        tables = (
            node.value
            for node in ast.walk(item)
            if isinstance(node, ast.Subscript) and getattr(node.slice, "id", "") == "i"
        )
        if (table := next(tables, None)) is not None:
            count = literal(len(table.elts)) if isinstance(table, ast.Tuple) else code("len(table)", table=table)
        else:
            count = self._constant(Constant(None, "count", "num_layers"), counts)
        loop = ast.comprehension(ast.Name("i" if self.reads_index else "_"), code("range(n)", n=count), [], 0)
        return _container(first.container, ast.ListComp(item, [loop]), first.channels_first)

    def _series(self, constant: Constant, specs: Sequence[Any]) -> Any:
        """The same for all layers, or different for the first alone, or looked up by the index."""
        rows = [spec if spec is ANY else spec.values for spec in specs]

        def one_of(part: slice) -> list[Any]:
            return [row if row is ANY else next(iter(known_of(row[part])), ANY) for row in rows]

        if not any(map(varies, known_of(tuple(rows)))):
            return self._constant(constant, one_of(slice(None)))
        self.reads_index = True
        if not any(varies(row[1:]) for row in known_of(tuple(rows))):
            first, rest = (self._constant(constant, one_of(part)) for part in (slice(1), slice(1, None)))
            flags = [getattr(side, "value", ...) for side in (first, rest)]
            if all(isinstance(flag, bool) for flag in flags):
                return code("i == 0") if flags[0] else negated(code("i == 0"))
            return (
                code("first and i == 0", first=first)
                if flags[1] is False
                else code("first if i == 0 else rest", first=first, rest=rest)
            )
        full = [
            row if row is ANY else tuple(next(iter(known_of(row)), None) if x is ANY else x for x in row)
            for row in rows
        ]
        longest = max(known_of(tuple(full)), key=len)
        if all(row == tuple(range(len(row))) for row in known_of(tuple(full))):
            return code("i")
        for period in (2, 3, 4, 5, 6):
            repeats = all(repr(row) == repr((longest[:period] * len(row))[: len(row)]) for row in known_of(tuple(full)))
            if repeats and len(longest) >= 2 * period:
                return code("table[i % period]", table=longest[:period], period=period)
        table = self.parameters.table(tuple(full), constant.hint)
        return code("table[i]", table=table)


def _container(container: str, layers: ast.expr, channels_first: bool) -> ast.Call:
    args: list[Any] = [layers]
    if container != SEQUENTIAL and isinstance(layers, ast.ListComp):
        args = [ast.GeneratorExp(layers.elt, layers.generators)]
    elif container == SEQUENTIAL and not isinstance(layers, ast.Dict):
        args = layers.elts if isinstance(layers, ast.List) else [ast.Starred(layers)]
    return call(Symbol(f"L.{container}"), *args, **({"channels_first": True} if channels_first else {}))
