"""The table of Paddle's operators. Each has a rule: a function that emits the ATen nodes which compute it.

A rule's signature describes its operator. After the emitter come the operands in PIR's order, then the attributes as
keywords. ProgramDesc's slots and attributes find their parameters by name, whatever their case and underscores, and a
slot such as `ShapeTensor` replaces the attribute `shape`. Each annotation says in which form the rule wants its
argument: `Value`, `Sequences`, lists of these, `Sizes`, `Number`, or a Python constant. An attribute that the signature
lacks is an error, unless it is known to change nothing.
"""

import dataclasses
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from converters.common.errors import ConversionError
from converters.formats.paddle_program import PIR_PREFIX, Operation
from converters.frontends.paddle.attributes import is_harmless, plain
from converters.frontends.paddle.values import Scratch

Function = TypeVar("Function", bound=Callable[..., Any])

_SYNONYMS = {"input": "x", "datalayout": "dataformat", "dim": "axis", "axes": "axis", "keepdims": "keepdim"}
_SCRATCH = "_"


def forms(parameter: inspect.Parameter) -> tuple:
    """The types in which a rule accepts an argument."""
    is_union = typing.get_origin(parameter.annotation) in (typing.Union, types.UnionType)
    return typing.get_args(parameter.annotation) if is_union else (parameter.annotation,)


@dataclasses.dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    outputs: list[str]
    rows: list[str]
    aliases: Mapping[str, str]

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.function).parameters.items())[1:])

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        own = {plain(name): name for name in self.parameters}
        return {**{word: own[same] for word, same in _SYNONYMS.items() if same in own}, **own, **self.aliases}

    def _parameter_for(self, slot: str | int) -> str | None:
        if isinstance(slot, int):
            operands = [name for name, p in self.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
            return operands[slot] if slot < len(operands) else None
        return self._spellings.get(plain(slot)) or self._spellings.get(re.sub("tensor(list)?$", "", plain(slot)))

    def bind(self, op: Operation) -> tuple[dict[str, tuple[str, ...]], dict[str, Any]]:
        """The variables and the attributes of `op`, by parameter."""
        variables, attributes, unknown = {}, {}, []
        for name, value in op.attributes.items():
            if parameter := self._spellings.get(plain(name)):
                attributes[parameter] = value
            elif not is_harmless(name, value):
                unknown.append(f"the attribute {name}={value!r:.40}")
        for slot, names in op.inputs.items():
            if parameter := self._parameter_for(slot):
                variables[parameter] = names
            else:
                unknown.append(f"the input {slot}")
        if unknown:
            raise ConversionError(f"{' and '.join(unknown)} could change its result")
        absent = {name: None for name, p in self.parameters.items() if type(None) in forms(p) and p.default is p.empty}
        wanted = {name: slot for name, slot in variables.items() if self.parameters[name].annotation != Scratch}
        return wanted, absent | attributes

    def results(self, op: Operation) -> list[tuple[str, ...]]:
        """The variables that each of the function's results goes to."""
        return [
            next(filter(None, (op.outputs.get(position), *map(op.outputs.get, slot.split("|")))), ())
            for position, slot in enumerate(self.outputs)
            if slot != _SCRATCH
        ]


RULES: dict[str, Rule] = {}


def rule(
    names: str, pir: str | None = None, *, outputs: str = "Out|Output|Y", rows: str = "", **aliases: str
) -> Callable[[Function], Function]:
    """Registers a rule.

    Args:
      names: the operator's names in ProgramDesc.
      pir: its names in PIR, if they differ.
      outputs: the slots of the results in PIR's order, with `_` for one that the rule does not return.
      rows: the parameters whose rows it treats one by one. They may be LoD tensors, and then so are the results.
      aliases: parameters for slots and attributes that have another name.
    """

    def register(function: Function) -> Function:
        kinds = [*names.split(), *(PIR_PREFIX + name for name in (names if pir is None else pir).split())]
        spellings = {plain(alias): parameter for alias, parameter in aliases.items()}
        RULES.update(dict.fromkeys(kinds, Rule(function, outputs.split(), rows.split(), spellings)))
        return function

    return register


def rule_for(op: Operation) -> Rule | None:
    return RULES.get(op.type) or RULES.get(op.type.removesuffix("_"))
