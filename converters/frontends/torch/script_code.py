"""Translates TorchScript's source text into graphs.

It evaluates what the file already decides (attributes, constants, and branches on them) and inlines functions, so
that a scripted layer comes out as straight as a traced one. What it cannot translate fails only if it is reached.
"""

import ast
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from converters.common.errors import ConversionError
from converters.formats import torch_objects, torch_packed
from converters.formats.torchscript import Class, Script, attribute_name
from converters.frontends.torch.script_modules import Module, Modules, changed_attributes
from converters.frontends.torch.script_values import fold, inline_lists, is_argument, is_known
from converters.frontends.torch.shared import PLACEMENT_OPTIONS, is_standard_class
from converters.graph.builder import Builder, fresh
from converters.graph.nodes import Argument, Callee, Items, Literal, Ref, Training
from converters.graph.units import State, Tensor, Unit, constant
from converters.ops.registry import canonical_name

MAX_STATEMENTS = 2_000_000
"""After inlining."""

Scope = dict[str, Any]

_NUMBERS = {"inf": float("inf"), "nan": float("nan")}
_CONVERSIONS = {"int": "int", "float": "float", "number": "item"}
_RENAMED = {"RaiseException": "raise", "IntImplicit": "int", "FloatImplicit": "float", "ScalarImplicit": "item"}
_IGNORED = {"print", "warn"}
_FAST_PATH_SWITCH = "get_fastpath_enabled"


@dataclasses.dataclass(frozen=True)
class _Global:
    """A dotted name that is no variable, such as `torch.relu`."""

    name: str


@dataclasses.dataclass(frozen=True)
class _Method:
    owner: Any
    cls: Class
    name: str


class _Raised(Exception):
    """The block being translated ends here."""


def translate(script: Script) -> Unit:
    modules = Modules(script)
    translator = _Translator(modules)
    for module in modules.all.values():
        for name in module.cls.methods:
            if module is modules.root or not (is_standard_class(module.unit.kind) or name.startswith("_")):
                translator.method(module, name)
    return modules.root.unit


class _Translator:
    def __init__(self, modules: Modules) -> None:
        self.modules, self.script = modules, modules.script
        self.b = Builder()
        self.running: Module | None = None
        self.instances: dict[Ref, Class] = {}
        self.statements = 0
        for module in modules.all.values():
            finals = {name: value for name, value in module.cls.constants.items() if not name.startswith("__")}
            for name, value in finals.items():
                with contextlib.suppress(_Raised):
                    module.unit.settings[name] = module.attributes[name] = self.expression(value, {})

    def method(self, module: Module, name: str) -> None:
        if name in module.unit.methods:
            return
        function, outer, self.running = module.cls.methods[name], self.running, module
        inputs, output = [argument.arg for argument in function.args.args[1:]], None
        with self.block() as b:
            defaults = self.defaults(function)
            output = self.argument(self.inline(function, [module, *map(Ref, inputs)], {}))
        module.unit.methods[name], self.running = (
            inline_lists(b.graph(inputs, output).replace(defaults=defaults)),
            outer,
        )

    @contextlib.contextmanager
    def block(self) -> Iterator[Builder]:
        outer, self.b = self.b, Builder()
        with contextlib.suppress(_Raised):
            yield self.b
        self.b = outer

    def refuse(self, what: str) -> NoReturn:
        self.b.unsupported(what[:200])
        raise _Raised

    def defaults(self, function: ast.FunctionDef) -> Scope:
        pairs = zip(reversed(function.args.args), reversed(function.args.defaults), strict=False)
        return {argument.arg: self.expression(value, {}) for argument, value in pairs}

    def inline(self, function: ast.FunctionDef, args: Sequence[Any], kwargs: Scope) -> Any:
        given = dict(zip((argument.arg for argument in function.args.args), args, strict=False))
        scope = {name: self.held(value) for name, value in (self.defaults(function) | given | kwargs).items()}
        self.body(function.body, scope)
        return scope.get("return")

    def body(self, statements: Sequence[ast.stmt], scope: Scope) -> None:
        self.statements += len(statements)
        if self.statements > MAX_STATEMENTS:
            raise ConversionError(f"its code comes to over {MAX_STATEMENTS:,} statements")
        for statement in statements:
            self.statement(statement, scope)

    def statement(self, statement: ast.stmt, scope: Scope) -> None:
        match statement:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(target, self.expression(value, scope, getattr(target, "id", "")), scope)
            case ast.Return(ast.expr() as value):
                scope["return"] = self.expression(value, scope)
            case ast.Expr(value):
                self.expression(value, scope)
            case ast.If(test, then, otherwise):
                self.branch(self.expression(test, scope), then, otherwise, scope)
            case ast.For(ast.Name(index), ast.Call(ast.Name("range"), [count]), body):
                self.loop(self.expression(count, scope), ast.Constant(True), index, body, scope)
            case ast.While(test, body):
                self.loop(None, test, "", body, scope)
            case ast.With([ast.withitem(manager, target)], body):
                context = self.expression(manager, scope)
                entered = self.call(self.attribute(context, "__enter__"), [], {})
                if target is not None:
                    self.assign(target, entered, scope)
                self.body(body, scope)
                self.call(self.attribute(context, "__exit__"), [None] * 3, {})
            case ast.Delete([ast.Subscript(container, key)]):
                self.operator("delete", [self.expression(part, scope) for part in (container, key)])
            case ast.Pass():
                pass
            case _:
                self.refuse(f"the statement `{ast.unparse(statement)}`")

    def held(self, value: Any) -> Any:
        """A list that gets a name may be changed through it, so it is made once."""
        return self.b.list(self.argument(value)) if isinstance(value, Items) else value

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = self.held(value)
            case ast.Tuple(parts):
                if not isinstance(value, tuple):
                    value = self.unpack(value, [getattr(part, "id", "") for part in parts])
                for part, item in zip(parts, value, strict=True):
                    self.assign(part, item, scope)
            case ast.Attribute(inner, name):
                owner, name = self.expression(inner, scope), attribute_name(name)
                if isinstance(owner, Module) and isinstance(owner.attributes.get(name), State):
                    self.b.set_state(owner.attributes[name], self.argument(value))
                else:
                    self.operator("_set_item", [owner, name, value])
            case _:
                self.refuse(f"assigning to `{ast.unparse(target)}`")

    def unpack(self, value: Any, names: Sequence[str]) -> tuple[Ref, ...]:
        return self.b.identity(self.argument(value), into=tuple(map(_named, names)))

    def branch(self, test: Any, then: Sequence[ast.stmt], otherwise: Sequence[ast.stmt], scope: Scope) -> None:
        if is_known(test):
            return self.body(then if test else otherwise, scope)
        blocks, survivors = [], []
        for statements in (then, otherwise):
            with self.block() as b:
                self.body(statements, inner := dict(scope))
                survivors.append((b, inner))
            blocks.append(b)
        if len(survivors) < 2:  # a check: what follows it need not be nested
            passed = [b for b, _ in survivors]
            self.b.emit("if", test, *((Builder() if b in passed else b).graph((), ()) for b in blocks), into=())
            if not survivors:
                raise _Raised
            self.b.nodes += passed[0].nodes
            return scope.update(survivors[0][1])
        (_, first), (_, second) = survivors
        pairs = {name: (first[name], second[name]) for name in first if name in second}
        scope.update({name: a for name, (a, b) in pairs.items() if a is b})
        scope.update({name: test for name, (a, b) in pairs.items() if a is True and b is False})
        merged = [name for name, (a, b) in pairs.items() if a is not b and not (a is True and b is False)]
        if not all(is_argument(pairs[name]) for name in merged):
            self.refuse("choosing a module or a function while the model runs")
        if merged or any(b.nodes for b in blocks):
            graphs = (b.graph((), tuple(inner[name] for name in merged)) for b, inner in survivors)
            scope.update(zip(merged, self.b.emit("if", test, *graphs, into=tuple(map(_named, merged))), strict=True))

    def loop(self, count: Any, test: ast.expr, index: str, body: Sequence[ast.stmt], scope: Scope) -> None:
        stored = (n for s in body for n in ast.walk(s) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        carried = [name for name in dict.fromkeys(node.id for node in stored) if name in scope]
        inputs, output = [fresh() for _ in (index, *carried)], ()
        with self.block() as b:
            self.body(body, inner := scope | dict(zip((index, *carried), map(Ref, inputs), strict=True)))
            output = self.argument((self.expression(test, inner), *(inner[name] for name in carried)))
        start = self.argument((count, self.expression(test, scope), tuple(scope[name] for name in carried)))
        results = self.b.loop(*start, b.graph(inputs, output), into=tuple(map(_named, carried)))
        scope.update(zip(carried, results, strict=True))

    def expression(self, node: ast.expr, scope: Scope, name: str = "") -> Any:
        def each(nodes: Sequence[Any]) -> list[Any]:
            return [self.expression(inner, scope) for inner in nodes]

        match node:
            case ast.Constant(value):
                return value
            case ast.Name(variable):
                return scope[variable] if variable in scope else _NUMBERS.get(variable, _Global(variable))
            case ast.UnaryOp(ast.USub(), operand):
                return self.operator("neg", each([operand]))
            case ast.BinOp(_, ast.Add() | ast.Sub(), ast.Constant(complex())):  # as in `1.5-2.j`
                return ast.literal_eval(node)
            case ast.Tuple(items):
                return tuple(map(self.held, each(items)))
            case ast.List(items):
                return Items(map(self.held, each(items)))
            case ast.Dict(keys, values):
                return self.operator("dict", [tuple(zip(each(keys), each(values), strict=True))])
            case ast.Attribute(owner, attribute):
                return self.attribute(self.expression(owner, scope), attribute_name(attribute))
            case ast.Subscript(container, key):
                return self.operator("getitem", each([container, key]))
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(attribute))]):
                return self.attribute(self.expression(owner, scope), attribute)
            case ast.Call(ast.Name("annotate"), [ast.Name(kind), value]) if kind in _CONVERSIONS:
                return self.operator(_CONVERSIONS[kind], each([value]))
            case ast.Call(ast.Name("annotate" | "unchecked_cast"), [_, value]):
                return self.expression(value, scope, name)
            case ast.Call(ast.Name("uninitialized")):
                return self.b.undefined()
            case ast.Call(ast.Name("isinstance"), [value, kinds]):
                listed = kinds.elts if isinstance(kinds, ast.Tuple) else [kinds]
                return self.operator(
                    "isinstance", [*each([value]), tuple(ast.unparse(k).split("[")[0] for k in listed)]
                )
            case ast.Call(ast.Attribute(tensor, "tolist"), []):
                return self.operator("tolist", each([tensor]))
            case ast.Call(function, args, keywords):
                callee, values = self.expression(function, scope), each(args)
                options = {str(keyword.arg): self.expression(keyword.value, scope) for keyword in keywords}
                return self.call(callee, values, options, name)
        self.refuse(f"the expression `{ast.unparse(node)}`")

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, _Global):
            if owner.name != "CONSTANTS":
                return _Global(f"{owner.name}.{name}")
            return self.stored(self.script.constants[int(name[1:])], f"CONSTANTS.{name}")
        cls = owner.cls if isinstance(owner, Module) else self.instances.get(owner) if isinstance(owner, Ref) else None
        if cls is not None and name in cls.methods:
            return _Method(owner, cls, name)
        if not isinstance(owner, Module):
            return self.operator("field", [owner, name])
        if name not in owner.attributes:
            self.refuse(f"the missing attribute `{name}`")
        return Training() if name == "training" else self.stored(owner.attributes[name], name)

    def stored(self, value: Any, name: str) -> Any:
        """A value from the pickles as an argument."""
        match value:
            case torch_objects.Tensor():
                small = constant(name, value.data)
                return small if isinstance(small, Literal) else self.modules.tensors(name, value.data, "constant")
            case torch_packed.PackedLinear() | torch_packed.PackedCell():
                return self.modules.unpack(name, value)
            case State():
                return self.b.get_state(value)
            case list() | tuple():
                return (Items if isinstance(value, list | Items) else tuple)(self.stored(item, name) for item in value)
            case dict():
                return self.operator("dict", [self.stored(tuple(value.items()), name)])
            case Module() | Tensor() | Literal() | int() | float() | str() | None:
                return value
        origin = getattr(value, "origin", "")
        if (cls := self.script.classes.get(origin)) and isinstance(value.state, dict) and not _changes_itself(cls):
            instance = self.stored(value.state, name)
            self.instances[instance] = cls
            return instance
        return "cpu" if origin == "torch.device" else self.refuse(f"the object in `{name}`")

    def call(self, callee: Any, args: list[Any], kwargs: Scope, name: str = "") -> Any:
        if isinstance(callee, _Method):
            owner = callee.owner
            # A trace hands a layer its own weight where that is tied. Inlined, it is seen to be a stored one.
            is_handed = isinstance(owner, Module) and any(arg in owner.unit.members.values() for arg in args)
            if not isinstance(owner, Module) or owner is self.running or is_handed or not is_argument(tuple(args)):
                return self.inline(callee.cls.methods[callee.name], [owner, *args], kwargs)
            self.method(owner, callee.name)
            output = owner.unit.methods[callee.name].output
            into = tuple(fresh() for _ in output) if type(output) is tuple else _named(name)
            return self.b.call(Callee(owner.unit, callee.name), *args, into=into, **kwargs)
        if not isinstance(callee, _Global):
            self.refuse("calling a value that is known only while the model runs")
        if callee.name.endswith(_FAST_PATH_SWITCH):  # the slow path has the same numbers, and has gradients
            return False
        if callee.name in self.script.functions:
            return self.inline(self.script.functions[callee.name], args, kwargs)
        if (cls := self.script.classes.get(callee.name.removesuffix(".__new__"))) is None:
            op = canonical_name(callee.name).removeprefix("prim.")
            options = {key: value for key, value in kwargs.items() if key not in PLACEMENT_OPTIONS}
            return None if op in _IGNORED else self.operator(_RENAMED.get(op, op), args, options, name)
        if cls.base == "NamedTuple":
            return self.operator("named_tuple", [cls.name.rpartition(".")[2], tuple(cls.fields), tuple(args)])
        instance = self.b.dict()
        self.instances[instance] = cls
        return instance

    def operator(self, op: str, args: Sequence[Any], kwargs: Scope | None = None, name: str = "") -> Any:
        if not kwargs and (folded := fold(op, args)) is not NotImplemented:
            return folded
        self.argument((*args, *(kwargs or {}).values()))
        result = self.b.emit(op, *args, into=_named(name), **kwargs or {})
        if op == "raise":
            raise _Raised
        return result

    def argument(self, value: Any) -> Argument:
        return value if is_argument(value) else self.refuse("using a module, a class or a function as a value")


def _changes_itself(cls: Class) -> bool:
    """A stored object is built anew wherever the code reads it, so it could not keep a change."""
    return "__setstate__" in cls.methods or any(
        changed_attributes(f for name, f in cls.methods.items() if name != "__init__")
    )


def _named(variable: str) -> str:
    return fresh("" if variable.startswith("_") else variable)
