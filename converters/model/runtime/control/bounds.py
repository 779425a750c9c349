"""How many turns a loop can take, as far as its condition follows from its counters."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from converters.graph.nodes import Argument, Graph, Literal, Node, Ref, names
from converters.model.runtime.control.numbers import Scheduled, Turns, is_on_host
from converters.model.runtime.handles import unwrap
from converters.ops.python import UNDEFINED

Test = Callable[[int], bool]
"""Whether a condition can hold after a given turn."""

_AND = frozenset({"__and__", "logical_and", "bitwise_and"})
_OR = frozenset({"__or__", "logical_or", "bitwise_or"})
_KEEP_FALSE = frozenset("bool item _local_scalar_dense identity alias clone to reshape squeeze all any".split())  # noqa: SIM905


def always(turn: int) -> bool:
    return True


def never(turn: int) -> bool:
    return False


def may_go_on(body: Graph, values: Mapping[str, Any], turns: Turns) -> Test:
    """For `i < 100 and not done`, that is `i < 100`. `values` holds what a trace of the body computed."""
    makers = {name: node for node in body.walk() for name in names(node.target)}

    def test(argument: Argument) -> Test:
        value = values.get(argument.name) if isinstance(argument, Ref) else argument
        if isinstance(value, Scheduled) and value.turns is turns:
            return lambda turn: bool(np.any(unwrap(value.at(turn))))
        if value is UNDEFINED:
            return never
        if isinstance(value, Literal):
            return always if value.array.any() else never
        if is_on_host(value):
            return always if np.any(unwrap(value)) else never
        maker = makers.get(argument.name) if isinstance(argument, Ref) else None
        if maker is None:
            return always
        if maker.op in _AND:
            return _both(*map(test, maker.args))
        if maker.op in _OR:
            return _either(*map(test, maker.args))
        if maker.op in _KEEP_FALSE and isinstance(maker.target, str):
            return test(maker.args[0])
        if maker.op in ("if", "cond"):
            then, otherwise = (test(_result(maker, block, argument.name)) for block in maker.blocks)
            return _either(_both(test(maker.args[0]), then), otherwise)
        return always

    return test(body.output[0])


def _result(node: Node, block: Graph, name: str) -> Argument:
    """What a branch gives to one of the node's names. One that raises gives nothing, so the loop ends."""
    if isinstance(node.target, str):
        return block.output
    return block.output[node.target.index(name)] if block.output else False


def _both(first: Test, second: Test) -> Test:
    if always in (first, second):
        return second if first is always else first
    return lambda turn: first(turn) and second(turn)


def _either(first: Test, second: Test) -> Test:
    if always in (first, second):
        return always
    return lambda turn: first(turn) or second(turn)
