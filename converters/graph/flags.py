"""Makes an operator's mode flag follow the mode, given how it stood in a run in eval mode and in a run in training."""

from typing import NamedTuple

from converters.graph.dataflow import argument, number, operator_of, with_argument
from converters.graph.nodes import Argument, Node, Training
from converters.ops.registry import Operator


class Joined(NamedTuple):
    evaluated: Node
    trained: Node


def _with(node: Node, changes: dict[str, Argument]) -> Node:
    for name, value in changes.items():
        node = with_argument(node, name, value)
    return node


def _in_full(node: Node, operator: Operator) -> Node:
    """With the defaults that an export leaves out, since it may do so in only one of the modes."""
    omitted = list(operator.positions)[len(node.args) :]
    args = (*node.args, *(argument(node, name) for name in omitted))
    return node.replace(args=args, kwargs={name: node.kwargs[name] for name in sorted(node.kwargs.keys() - omitted)})


def is_dropout(node: Node) -> bool:
    return node.op == "dropout" and argument(node, "train") is True


def without_mode(node: Node) -> Node:
    """Without the arguments in which the two modes are expected to differ."""
    operator = operator_of(node)
    if operator is None or operator.mode_flag is None:
        return node
    varying = [operator.mode_flag, operator.rate, *operator.statistics, "momentum" if operator.statistics else None]
    return _with(_in_full(node, operator), dict.fromkeys(filter(None, varying)))


def follow_together(evaluated: Node, trained: Node, is_assumed: bool) -> Joined | None:
    """Both nodes with the same flag, rate and statistics. None if no one node can stand for the two.

    Args:
      evaluated: from eval mode.
      trained: from training.
      is_assumed: their module was in eval mode both times, so a flag that is off is taken to be its mode.
    """
    operator = operator_of(evaluated)
    if operator is None or operator.mode_flag is None:
        return Joined(evaluated, trained)
    evaluated, trained = _in_full(evaluated, operator), _in_full(trained, operator)
    flag = operator.mode_flag
    on_in_eval, on_in_training = bool(argument(evaluated, flag)), bool(argument(trained, flag)) or is_assumed
    changes: dict[str, Argument] = {flag: Training()}

    if operator.rate:
        rate_in_eval, rate = (number(argument(node, operator.rate)) for node in (evaluated, trained))
        if rate_in_eval is None or rate is None:
            return None
        if on_in_eval and rate_in_eval:  # it is always on
            return Joined(evaluated, trained)
        # Dropout that is never on keeps its layer, at a rate of zero.
        changes[operator.rate] = rate if on_in_training else 0.0
        return Joined(_with(evaluated, changes), _with(trained, changes))

    if on_in_eval or not on_in_training:
        return Joined(evaluated, trained)
    if operator.statistics:
        changes["momentum"] = argument(trained, "momentum")
        if all(argument(trained, name) is None for name in operator.statistics):
            # Training ignores the stored statistics, which is to move them by nothing.
            changes |= {name: argument(evaluated, name) for name in operator.statistics} | {"momentum": 0.0}
        if number(changes["momentum"]) is None:
            return None
    return Joined(_with(evaluated, changes), _with(trained, changes))


def follow_alone(node: Node, in_training: bool, is_assumed: bool) -> Node:
    """For a node that only one mode runs. Its module may still be put into the other mode by itself."""
    operator = operator_of(node)
    if operator is None or operator.mode_flag is None:
        return node
    is_on = argument(node, operator.mode_flag)
    if operator.statistics and argument(node, operator.statistics[0]) is None:
        follows = False  # a norm without statistics passes True in both modes
    elif in_training:
        follows = is_on or is_assumed
    else:
        follows = not is_on and (is_assumed or not operator.statistics)
    return with_argument(node, operator.mode_flag, Training()) if follows else node
