"""The arguments of a constructor: the sizes, and whatever else differs between the modules of a class.

A constant has a value for each module. It gets the name of an attribute or a setting of the source that has those
values. Any name is right for the converted model, so the choice matters only to a reader, and to other sizes.
"""

import ast
import collections
import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flax import nnx

from converters.model.interface import source_of
from converters.printing.classes.specs import SIZES, Constant
from converters.printing.lowering.types import Varying
from converters.printing.parts import Part, Tree
from converters.printing.syntax import ANY, code, identifier, is_identifier, is_number, literal, negated

Values = tuple[Any, ...]
"""One for each module of the class."""

_HEAD_SIZE = r"head_(dim|size)|^d_kv$|key_value_proj_dim"
_HEADS = r"heads?(_kv)?$"
_FEATURES = r"(size|dim|features|channels|width|labels|classes|experts|bins|inner|embd)$|^d_(model|ff|kv)$"
_NOT_FEATURES = r"patch|image|kernel|window|batch|max_|chunk|type_vocab|group|shift|stride|seq_len|_pad|^(start|end)_"
_ROWS = r"vocab|position|bucket|num_embeddings|_len$"
_NAMES = {
    "features": _FEATURES,
    "rows": _ROWS,
    "count": r"layers?$|^depth$|blocks$",
    "shape": f"{_FEATURES}|{_HEADS}|{_ROWS}|top_k|per_tok",
    "bound": f"{_FEATURES}|{_ROWS}|rotary",
}
_USUAL = "hidden_size d_model n_embd dim embed_dim intermediate_size vocab_size num_labels num_hidden_layers num_layers"
_SAME_WORDS = {"k": "key", "v": "value", "kv": "key", "classifier": "label", "score": "label", "wpe": "position"}
_SMALL = 8
"""A constant in the code that is below this equals some setting by chance too often."""
_MOST_UNNAMED = 4


class Use(NamedTuple):
    """A constant where it stands."""

    values: Values
    constant: Constant
    member: str = ""
    """The member that it builds. It is empty in the code of a method."""


class Vocabulary:
    """The sizes that the source names anywhere: in its config, and in the attributes of its modules."""

    def __init__(self, tree: Tree) -> None:
        source = source_of(tree.top.module)
        self.settings = collections.defaultdict[str, set[int]](set)
        pending = [json.loads(source.pretrained.config)] if source and source.pretrained else []
        while pending:
            for name, value in pending.pop().items():
                pending += [value] if isinstance(value, dict) and name.endswith("config") else []
                self.settings[name] |= {value} if type(value) is int else set()
        attributes = collections.defaultdict[str, set[Any]](set)
        for part in tree.parts.values():
            for name, value in part.attributes.items():
                attributes[name].add(value if type(value) is int else None)
        self.attributes = {name: values for name, values in attributes.items() if len(values) == 1}


def _agree(first: Values, second: Values) -> bool:
    return all(a is ANY or b is ANY or repr(a) == repr(b) for a, b in zip(first, second, strict=True))


def known_of(values: Values) -> list[Any]:
    return [value for value in values if value is not ANY]


def varies(values: Values) -> bool:
    return len(set(map(repr, known_of(values)))) > 1


def _words(text: str) -> set[str]:
    words = (word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+", text))
    return {_SAME_WORDS.get(word, word) for word in words} - {
        "size",
        "dim",
        "num",
        "embed",
        "embedding",
        "attention",
        "max",
    }


@dataclasses.dataclass
class Parameter:
    values: Values
    role: str
    is_sources: bool = False
    """Its name is the source's."""

    @property
    def default(self) -> Any:
        return known_of(self.values)[0]


class Parameters:
    """Those of one class."""

    def __init__(self, parts: Sequence[Part], vocabulary: Vocabulary, members: set[str]) -> None:
        self.parts, self.vocabulary = parts, vocabulary
        self.members = members
        self.taken = {*dir(nnx.Module), "self", "rngs", "i", "deterministic", "use_running_average"}
        self.attributes = [part.attributes for part in parts]
        self.found: dict[str, Parameter] = {}
        self.stored: dict[str, str] = {}
        """Those that methods read, each with the name of the attribute that keeps it."""
        self.unnamed: list[Use] | None = []
        """The sizes for which the source has no name. It is None once `name_the_rest` has seen them all."""

    def in_method(self, node: ast.AST) -> Any:
        """What takes the place of a constant in the code of a method, or None for any other node."""
        if (varying := getattr(node, "varying", None)) is None:
            if not is_number(node):
                return None
            varying = Varying((node.value,) * len(self.parts))  # type: ignore[attr-defined]
        if varying.name:
            return self._setting(varying.name, varying.values)
        if not is_number(node):
            return self.flag(varying.values, "is_variant", in_method=True)
        role = getattr(node, "role", "")
        return self.expression(Use(varying.values, Constant(None, role, "size" if role else "constant")))

    def expression(self, use: Use) -> Any:
        """A literal, or an expression of the parameters."""
        values, constant, member = use
        known = known_of(values)
        is_size = constant.role in SIZES and all(type(value) is int for value in known)
        if is_size and (named := self._size(use)) is not None:
            return named
        if not is_size and not member and (found := self._by_root(use) or self._by_attribute(use)):
            return found
        if constant.role == "count":
            return self._read(self._bind(constant.hint, values, "count"), use)
        is_free = is_size and max(known) > 1 and (bool(member) or varies(values))
        if is_free and self.unnamed is not None:
            self.unnamed.append(use)
            return literal(known[0])
        if is_free or varies(values):
            alike = (
                name for name, p in self.found.items() if _agree(p.values, values) and (p.role in SIZES) == is_size
            )
            fitting = (name for name in alike if not self.found[name].is_sources and self.found[name].role != "count")
            if name := next(
                (
                    name
                    for name in fitting
                    if is_size or name.startswith(constant.hint) or varies(self.found[name].values)
                ),
                None,
            ):
                return self._read(self._bind(name, values, constant.role), use)
        if varies(values):
            return self._read(self._bind(self._own_attribute(use) or constant.hint, values, constant.role), use)
        return literal(known[0])

    def flag(self, values: Values, hint: str, in_method: bool = False) -> Any:
        """A condition. It may follow from the parameters that there are."""
        use = Use(values, Constant(None, hint=hint), "" if in_method else hint)
        for first, second in (("in_channels", "out_channels"), ("in_features", "out_features")):
            if {first, second} <= self.found.keys() and not in_method:
                pairs = zip(self.found[first].values, self.found[second].values, strict=True)
                if _agree(tuple(a != b for a, b in pairs), values):
                    return code("a != b", a=self._read(first, use), b=self._read(second, use))
        opposite = use._replace(values=tuple(value if value is ANY else not value for value in values))
        if not self._own_attribute(use) and self._own_attribute(opposite):
            return negated(self.expression(opposite))
        return self.expression(use)

    def table(self, values: Values, hint: str) -> Any:
        """A tuple with a value for each layer of a list."""
        return ast.Name(self._bind(hint, values, "", is_sources=True))

    def _by_root(self, use: Use) -> Any:
        """A scale that is the square root of a size, or one over that, follows the size."""
        for power in (0.5, -0.5) if all(type(x) is float and 1e-3 < x < 1e3 for x in known_of(use.values)) else ():
            sizes = tuple(value if value is ANY else round(value ** (1 / power)) for value in use.values)
            pairs = zip(known_of(sizes), known_of(use.values), strict=True)
            is_named = self._own_attribute(use) or not float(4 * known_of(use.values)[0]).is_integer()
            if is_named and all(size >= _SMALL and size**power == value for size, value in pairs):
                size = use._replace(values=sizes, constant=Constant(None, "features"))
                if name := next(self._names_for(size, sizes, _FEATURES), None):
                    read = self._read(self._bind(name, sizes, "features", is_sources=True), use)
                    return code("size**power", size=read, power=power)
        return None

    def _by_attribute(self, use: Use) -> Any:
        """For a constant in a method: the source's attribute that has it."""
        name = self._own_attribute(use)
        return name and self._read(self._bind(name, use.values, "", is_sources=True), use)

    def _setting(self, name: str, values: Values) -> Any:
        """An attribute of the source, for a condition in a method."""
        return self._read(self._bind(name, values, "", is_sources=True), Use(values, Constant(None)))

    def name_the_rest(self) -> None:
        """The first size that comes in and the last that goes out are arguments. So are the others, if they are few."""
        uses, self.unnamed = self.unnamed or [], None
        distinct: list[Use] = []
        for use in uses:
            if not any(_agree(use.values, other.values) for other in distinct):
                distinct.append(use)
        outputs = [use for use in uses if use.constant.hint.startswith("out_")]
        for use in distinct:
            hint = use.constant.hint
            is_last = use is not distinct[0] and bool(outputs) and _agree(use.values, outputs[-1].values)
            if is_last:
                hint = outputs[-1].constant.hint
            elif use is not distinct[0] and hint.startswith(("in_", "out_", "num_features")):
                hint = "hidden_features" if "hidden_features" not in self.found else f"{use.member}_features"
            if is_last or use is distinct[0] or varies(use.values) or len(distinct) <= _MOST_UNNAMED:
                self._bind(hint, use.values, use.constant.role, is_new=True)

    def _bind(self, hint: str, values: Values, role: str, is_sources: bool = False, is_new: bool = False) -> str:
        others = {name for name, known in self.found.items() if is_new or not _agree(known.values, values)}
        name = identifier(hint, self.taken | others, "constant")
        old = self.found.setdefault(name, Parameter(values, role, is_sources))
        old.values = tuple(new if known is ANY else known for known, new in zip(old.values, values, strict=True))
        return name

    def _read(self, name: str, use: Use) -> Any:
        if use.member:
            return ast.Name(name)
        own = self.stored.setdefault(name, identifier(name, self.members | set(self.stored.values())))
        return ast.Attribute(code("self"), own)

    def _own_attribute(self, use: Use) -> str | None:
        """One that has these values, if they are too particular for that to be by chance."""
        known = known_of(use.values)
        if not varies(use.values) and not (type(known[0]) is float and not float(2 * known[0]).is_integer()):
            return None
        names = (name for name in self.attributes[use.values.index(known[0])] if self._is_own(name, use.values))
        return next((name for name in names if self._is_free(name, use.values)), None)

    def _is_own(self, name: str, values: Values) -> bool:
        return _agree(tuple(attributes.get(name) for attributes in self.attributes), values)

    def _is_free(self, name: str, values: Values) -> bool:
        is_usable = is_identifier(name) and name not in self.taken and not name.startswith("_")
        return is_usable and (name not in self.found or _agree(self.found[name].values, values))

    def _names_for(self, use: Use, values: Values, pattern: str) -> Iterator[str]:
        """The source's names that have these values, the best first."""
        known, role = set(known_of(values)), use.constant.role
        everywhere = self.vocabulary.settings | {
            name: found for name, found in self.vocabulary.attributes.items() if not self.vocabulary.settings.get(name)
        }
        names = {name for attributes in self.attributes for name in attributes if self._is_own(name, values)}
        if use.member or min(known) >= _SMALL:
            names |= {name for name, found in everywhere.items() if known <= found}
        words, usual = _words(use.member + "_" + self.parts[0].kind * (role == "count")), _USUAL.split()
        words = _words(use.constant.hint) if use.constant.is_passed_on and self._has_synonym(use) else words

        def rank(name: str) -> tuple:
            is_setting = bool(self.vocabulary.settings.get(name))
            is_head = bool(re.search(_HEAD_SIZE, name)) == bool(use.member)
            position = usual.index(name) if name in usual else len(usual)
            is_hinted = name == use.constant.hint and not self._has_synonym(use)
            shared = [-len(each & _words(name)) for each in (words, _words(self.parts[0].kind))]
            is_new = name not in self.found
            return not is_hinted, shared[0], is_head, is_new, not is_setting, position, shared[1], len(name), name

        fitting = (name for name in names if re.search(pattern, name) and self._is_free(name, values))
        is_for_rows = role in ("rows", "count") or pattern == _HEADS
        usable = (
            name
            for name in fitting
            if is_for_rows or (re.search(_ROWS, name) and role != "features") or not re.search(_NOT_FEATURES, name)
        )
        return iter(sorted(usable, key=rank))

    def _size(self, use: Use) -> Any:
        """By one of the source's names, or by a simple formula of them."""
        values, constant, member = use

        def named(values: Values, pattern: str) -> Any:
            name = next(self._names_for(use, values, pattern), None)
            return name and self._read(self._bind(name, values, constant.role, is_sources=True), use)

        def scaled(factor: int, divisor: int = 1, offset: int = 0) -> Values | None:
            if any((value * factor - offset) % divisor or value <= offset for value in known_of(values)):
                return None
            return tuple(value if value is ANY else (value * factor - offset) // divisor for value in values)

        pattern = _NAMES[constant.role]
        keeps_name = constant.is_passed_on and not self._has_synonym(use)
        if keeps_name and (found := named(values, f"^{re.escape(constant.hint)}$")):
            return found
        if max(known_of(values)) <= 1 and not re.search("label|layer|head|channels", constant.hint + member):
            return None
        if constant.role == "bound" and (found := named(scaled(2) or (), _HEAD_SIZE)):
            return code("size // 2", size=found)
        is_one_head = any(re.search(_HEAD_SIZE, name) for name in list(self._names_for(use, values, pattern))[:1])
        if is_one_head and member and (product := self._by_heads(use)) is not None:
            return product
        if max(known_of(values)) >= 1 and (found := named(values, pattern)):
            return found
        if constant.hint == "features" and (found := named(values, _HEADS)):  # a table of biases for attention
            return found
        if not member or constant.role == "count" or constant.is_passed_on:
            return None
        if "freq" in member and (found := named(scaled(2) or (), _HEAD_SIZE)):
            return code("size // 2", size=found)
        if constant.role == "rows":
            return (
                (shorter := scaled(1, offset=2)) and (found := named(shorter, _ROWS)) and code("size + 2", size=found)
            )
        if (product := self._by_heads(use)) is not None:
            return product
        for factor in (2, 3, 4):
            if (part := scaled(1, factor)) and min(known_of(part)) >= _SMALL and (found := named(part, _FEATURES)):
                return code("factor * size", factor=factor, size=found)
        return None

    def _has_synonym(self, use: Use) -> bool:
        """Whether the config has another name for a submodule's attribute, as `num_local_experts` for `num_experts`."""
        hint, settings, known = use.constant.hint, self.vocabulary.settings, set(known_of(use.values))
        return not settings.get(hint) and any(
            _words(hint) & _words(name) for name in settings if settings[name] == known
        )

    def _by_heads(self, use: Use) -> Any:
        """The width of a projection in attention."""
        own = (name for name in self.attributes[0] if re.search(_HEAD_SIZE, name) and "all_" not in name)
        depths = tuple(attributes.get(name, 0) for name in list(own)[:1] for attributes in self.attributes)
        if not depths or not all(type(depth) is int and depth > 0 for depth in depths):
            return None
        if not re.match(r"([qkvo]|query|key|value|out)(_proj)?$", use.member) or use.constant.hint.startswith(
            "in_"
        ) != use.member.startswith("o"):
            return None
        if any(value is not ANY and value % depth for value, depth in zip(use.values, depths, strict=True)):
            return None
        heads = tuple(
            value if value is ANY else value // depth for value, depth in zip(use.values, depths, strict=True)
        )
        usual = "num_key_value_heads" if use.member[0] in "kv" else "num_heads"
        depth = next(self._names_for(use, depths, _HEAD_SIZE), None)
        if depth is None:
            return None
        count = self._bind(next(self._names_for(use, heads, _HEADS), usual), heads, "shape", is_sources=True)
        size = self._bind(depth, depths, "shape", is_sources=True)
        return code("count * size", count=self._read(count, use), size=self._read(size, use))
