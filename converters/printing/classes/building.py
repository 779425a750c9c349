"""Sorts the modules into classes, from the innermost outward, and writes each class."""

import ast
import collections
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from converters.common.trees import Path, walk
from converters.graph.nodes import reads
from converters.model.interface import skips_padding, source_of
from converters.printing.classes.aligning import Variant
from converters.printing.classes.constructors import Joiner
from converters.printing.classes.members import ITEMS, Members, Share
from converters.printing.classes.merging import Merger, count_differences
from converters.printing.classes.methods import method_of, variants_of
from converters.printing.classes.parameters import Parameters, Vocabulary
from converters.printing.classes.repeats import Block, with_blocks
from converters.printing.classes.specs import SIZES, Build, Code, Constant, Spec
from converters.printing.code.blocks import tidied
from converters.printing.code.calls import CALL, Signature
from converters.printing.code.naming import with_names
from converters.printing.code.statements import Body
from converters.printing.lowering.methods import Key, Lowering
from converters.printing.lowering.types import Type
from converters.printing.parts import Part, blamed_on
from converters.printing.syntax import (
    OWN,
    Global,
    Symbol,
    assign,
    assign_attribute,
    attribute,
    call,
    code,
    function,
    identifier,
    literal,
    mapped,
    nodes_in,
    statement,
)
from converters.saving.parts import MODE_FLAGS
from fusedops import MultiHeadAttention

_NAMELESS = ("Module", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential", "LayerList")
"""A module of one of these kinds is named after its attribute."""
_MOST_OTHER_STEPS, _MOST_OTHER_MEMBERS = 72, 4
"""Modules that differ by more get a class each."""


@dataclasses.dataclass
class _Module:
    part: Part
    methods: dict[str, dict[str, Variant]]
    members: dict[str, Spec]
    corrections: dict[Path, Spec]
    shares: list[Share]

    def is_like(self, other: "_Module") -> bool:
        if self._outline() != other._outline():
            return False
        is_nameless = self.part.kind in _NAMELESS
        if len(self.members.keys() ^ other.members.keys()) > _MOST_OTHER_MEMBERS * (not is_nameless):
            return False
        pairs = [[next(iter(each.methods[name].values())) for each in (self, other)] for name in self.methods]
        differences = sum(count_differences(*pair) for pair in pairs)
        orders = [[list(variant.graph.inputs) for variant in pair] for pair in pairs]
        agree = all(_positions_agree(*order) for order in orders)
        return agree and differences <= _MOST_OTHER_STEPS * (not is_nameless)

    def _outline(self) -> Any:
        return list(self.methods), list(self.corrections), self.shares, self.part.base, self.part.module.precision


def _positions_agree(first: list[str], second: list[str]) -> bool:
    """Only the keywords at the end of a signature may differ."""
    return (first[:1] == second[:1] and set(first) | set(second) != set(first) ^ set(second)) or first == second


class Classes:
    def __init__(self, lowering: Lowering) -> None:
        self.lowering, self.tree = lowering, lowering.tree
        self.signatures: dict[Key, Signature] = {}
        self.builds: dict[Part, Build] = {}
        self.members, self.vocabulary = Members(self.tree, self.builds), Vocabulary(self.tree)
        self.definitions: list[ast.ClassDef] = []

    def write(self) -> list[ast.ClassDef]:
        """The top module's class comes last."""
        waiting = [part for part in self.tree.parts.values() if part.is_class]
        while waiting:
            kinds = collections.defaultdict[str, list[Part]](list)
            for part in waiting:
                kinds[part.kind].append(part)
            # A kind that holds itself, however deep down, gets a class for each level.
            ready = [[part for part in parts if self._is_ready(part)] for parts in kinds.values()]
            whole = (parts for parts in ready if parts and len(parts) == len(kinds[parts[0].kind]))
            parts = next(whole, None) or next(filter(None, ready))
            for modules in self._groups(parts):
                with blamed_on(modules[0].part):
                    self._write_class(modules)
            waiting = [part for part in waiting if part not in self.builds]
        return self.definitions

    def _is_ready(self, part: Part) -> bool:
        inner = filter(None, map(self.tree.part_of, part.members.values()))
        return all(child in self.builds if child.is_class else self._is_ready(child) for child in inner)

    def _groups(self, parts: list[Part]) -> list[list[_Module]]:
        groups: list[list[_Module]] = []
        for part in parts:
            with blamed_on(part):
                methods = variants_of(self.lowering, part, parts[0], self.signatures)
                corrections = dict(self.members.corrections(part))
                module = _Module(part, methods, self.members.of(part), corrections, self.members.shares[part])
            group = next((group for group in groups if module.is_like(group[0])), None)
            groups += [[]] if group is None else []
            (groups[-1] if group is None else group).append(module)
        return groups

    def _write_class(self, modules: list[_Module]) -> None:
        first = modules[0]
        taken = {name for module in modules for name in (*module.part.members, *module.methods)}
        parameters = Parameters([module.part for module in modules], self.vocabulary, taken)
        for position, module in enumerate(modules):
            for variant in (variant for variants in module.methods.values() for variant in variants.values()):
                variant.module = position

        written = {name: self._statements(modules, name) for name in first.methods}

        # The first pass finds the sizes that the source has no name for.
        for is_first in (True, False):
            bodies = {name: mapped(statements, parameters.in_method) for name, (statements, _) in written.items()}
            assignments = self._assignments(modules, parameters)
            if is_first:
                parameters.name_the_rest()

        methods = [self._method(modules, name, body, written[name][1]) for name, body in bodies.items()]
        flags = [flag for flag in MODE_FLAGS if any(getattr(node, "attr", "") == flag for node in nodes_in(methods))]
        assignments += [assign_attribute(code("self"), own, ast.Name(name)) for name, own in parameters.stored.items()]
        assignments += [assign_attribute(code("self"), flag, literal(False)) for flag in flags]
        read = dict.fromkeys(node.id for node in nodes_in(assignments) if isinstance(node, ast.Name))
        found = {name: parameters.found[name] for name in read if name in parameters.found}
        order = sorted(found, key=lambda name: found[name].role not in SIZES)
        defaults = {name: found[name].default for name in order}
        constructor = function("__init__", ["self", *order], assignments, list(defaults.values()))
        constructor.args.kwonlyargs = [ast.arg("rngs")]
        constructor.args.kw_defaults = [None if "rngs" in read else literal(None)]

        borrows = any("_borrows" in vars(module.part.module) for module in modules)
        base = "L.TiedModule" if borrows or any(share.is_tie for share in first.shares) else "nnx.Module"
        base = f"L.{first.part.base}" if first.part.base else base
        name = identifier(_class_name(first.part), {each.name for each in self.definitions} | {"load"}, "Block")
        body = [constructor, *_set_view(flags), *methods]
        self.definitions.append(ast.ClassDef(name, [code(base)], [], body, []))

        for position, module in enumerate(modules):
            given = {each: Constant(found[each].values[position], found[each].role, each, True) for each in order}
            self.builds[module.part] = Build(Global(OWN, name), given, defaults, len(order), "rngs" in read)

    def _statements(self, modules: list[_Module], name: str) -> tuple[list[ast.stmt], set[str]]:
        """Those of a method, and the names that they read."""
        variants = [variant for module in modules for variant in module.methods[name].values()]
        parts, has_state = [module.part for module in modules], self.lowering.has_state
        members = [set(module.members) - {"rngs", ITEMS} for module in modules]
        merged = Merger(variants, members, [part.attributes for part in parts], has_state)
        graph = merged.graph
        if parts == [self.tree.top] and parts[0].kind == "Program" and not has_state:
            graph, blocks = with_blocks(parts[0], graph, {each.name for each in self.definitions})
            self.definitions += [self._block(block, merged.types) for block in blocks]
        body = Body(self.tree, parts, graph, merged.types, has_state)
        return tidied(with_names(body, body.write())), set(reads(graph))

    def _block(self, block: Block, types: Mapping[str, Type]) -> ast.ClassDef:
        """The class for a repeated block of a flat program."""
        named = tuple(name for name in block.graph.inputs if not name.startswith("%"))
        body = Body(self.tree, [self.tree.top], block.graph.replace(inputs=named), types, False, block.layers)
        statements = tidied(with_names(body, [function("%/call", ["self", *block.graph.inputs], body.write())]))
        (method,) = mapped(
            statements, lambda x: attribute(code("self"), x.varying.name) if hasattr(x, "varying") else None
        )
        method.name = CALL
        variables = {name for path, name in block.layers.items() if isinstance(body.at(path), nnx.Variable)}
        kinds = {name: "nnx.Variable" if name in variables else "nnx.Module" for name in block.layers.values()}
        kinds |= dict.fromkeys(block.constants, "float")
        fields = [ast.AnnAssign(ast.Name(name), code(kind), None, 1) for name, kind in kinds.items()]
        return ast.ClassDef(block.name, [Global("typing", "NamedTuple").node], [], [*fields, method], [])

    def _assignments(self, modules: list[_Module], parameters: Parameters) -> list[ast.stmt]:
        """The statements of the constructor."""
        first, assignments = modules[0], list[ast.stmt]()
        for name in dict.fromkeys(name for module in modules for name in module.members):
            specs = [module.members.get(name, Constant(None, hint=name)) for module in modules]
            value = Joiner(parameters, name or "layers").expression(specs)
            assignments += [_comment(spec.comment) for spec in specs if isinstance(spec, Code) and spec.comment][:1]
            if name == ITEMS and first.part.base and isinstance(value, ast.Call):
                assignments.append(ast.Expr(ast.Call(code("super().__init__"), value.args, value.keywords)))
            elif name == ITEMS and first.part.base:
                assignments += [
                    assign(ast.Name("_"), value),
                    statement("super().__init__(*_, channels_first=_.channels_first)"),
                ]
            else:
                assignments.append(assign_attribute(code("self"), name, value))
        for path in first.corrections:
            value = Joiner(parameters, path[-1]).expression([module.corrections[path] for module in modules])
            assignments.append(self._assignment(first.part, path, value))
        for path, owner, is_tie in first.shares:
            if is_tie and not first.part.base and not any("." in name for name in (*path, *owner)):
                assignments.append(statement("self.tie(path, to=owner)", path=".".join(path), owner=".".join(owner)))
            else:
                assignments.append(self._assignment(first.part, path, self.tree.access(first.part, owner)))
        return assignments

    def _assignment(self, part: Part, path: Path, value: ast.expr) -> ast.stmt:
        target = self.tree.access(part, path)
        if isinstance(target, ast.Call):
            return assign_attribute(self.tree.access(part, path[:-1]), path[-1], value)
        return assign(target, value)

    def _method(self, modules: list[_Module], name: str, statements: list[ast.stmt], read: set[str]) -> ast.FunctionDef:
        variants = {(module.part, graph): each for module in modules for graph, each in module.methods[name].items()}
        fewest = max((len(node.args) - 1 for key in variants for _, node in self.lowering.calls[key]), default=0)
        top = modules[0].part if modules[0].part is self.tree.top else None
        definition, signatures = method_of(name, list(variants.values()), statements, read, fewest, top)
        definition.decorator_list = list(self._decorators(name)) if top else []
        self.signatures.update(zip(variants, signatures, strict=True))
        return definition

    def _decorators(self, name: str) -> Iterator[ast.expr]:
        """What the converted model does around each of its calls."""
        top = self.tree.top.module
        if top.precision is not None:
            precision = str(getattr(top.precision, "name", top.precision)).lower()
            yield code("jax.default_matmul_precision(precision)", precision=precision)
        if (source := source_of(top)) is None:
            return
        ops = {node.op for lowered in self.lowering.lowered.values() for node in lowered.graph.walk()}
        if "_pad_packed_sequence" in ops:
            yield code("F.check_padding")
        layers = [layer for _, layer in walk(top) if isinstance(layer, nnx.Module)]
        has_attention = "dot_product_attention" in ops or any(isinstance(x, MultiHeadAttention) for x in layers)
        is_narrow = any(isinstance(x, nnx.Conv) and jnp.dtype(x.dtype or x.kernel.dtype).itemsize < 4 for x in layers)
        has_wide_loss = "cross_entropy_loss" in ops and any(isinstance(x, nnx.Embed) for x in layers)
        if has_attention or is_narrow or has_wide_loss:
            yield code("F.skip_padding" if skips_padding(top) else "F.skip_unused_rows")
        if source.pretrained and name == CALL and (origins := json.loads(source.pretrained.origins)):
            places = {field: list(map(tuple, each)) for field, each in origins.items()}
            yield call(Symbol("F.optional_outputs"), **places)


def _class_name(part: Part) -> str:
    if part.kind not in _NAMELESS:
        return part.kind
    member = next((name for name in reversed(part.path) if not name.isdecimal()), "model")
    name = "".join(word[:1].upper() + word[1:] for word in re.split(r"[\W_]+", member))
    return name.removesuffix("s") if part.path and part.path[-1].isdecimal() else name


def _comment(text: str) -> ast.stmt:
    return ast.Expr(ast.Name(f"# {text}"))


def _set_view(flags: list[str]) -> list[ast.stmt]:
    """`nnx.view` reaches only modules that have this method."""
    body = [
        ast.If(code("x is not None", x=ast.Name(flag)), [assign_attribute(code("self"), flag, ast.Name(flag))], [])
        for flag in flags
    ]
    return [function("set_view", ["self", *flags], list(body), [None] * len(flags))] if flags else []
