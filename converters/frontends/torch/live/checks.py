"""Reads the model's source to tell the branches that change no result.

One kind only rejects bad inputs, such as `if ids.max() >= size: raise ...`. The exporter cannot follow any branch on a
value, but this kind can be passed over, as PyTorch's own assertions are, unless the model catches the exception and
goes on. Another kind only chooses how a tensor lies in memory.
"""

import ast
import builtins
import functools
import linecache
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

_REFUSALS = ("AssertionError", "IndexError", "RuntimeError", "TypeError", "ValueError")
"""Another exception may be meant for a caller to catch."""


class Check(NamedTuple):
    passing_outcome: bool
    """What the tensor must be, for the code to go on."""
    raises: type[Exception]


def check_at(frame: FrameType) -> Check | None:
    """The check that `frame` is making. None if it tests the tensor for another reason."""
    return _checks_in(_syntax_of(frame)).get(frame.f_lineno)


def only_chooses_a_layout(frame: FrameType) -> bool:
    """Whether `frame` is at the condition of an `if ...: x = x.contiguous()`."""
    return frame.f_lineno in _layout_choices_in(_syntax_of(frame))


@functools.lru_cache(maxsize=16)
def _layout_choices_in(tree: ast.Module) -> set[int]:
    lines = set()
    for statement in ast.walk(tree):
        match statement:
            case ast.If(test=condition, body=[ast.Assign([ast.Name(name)], value)], orelse=[]):
                keeps_outcome = any(isinstance(node, ast.NamedExpr) for node in ast.walk(condition))
                if ast.unparse(value) == f"{name}.contiguous()" and not keeps_outcome:
                    lines.add(condition.lineno)
    return lines


def _syntax_of(frame: FrameType) -> ast.Module:
    return _parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


@functools.lru_cache(maxsize=16)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # a notebook's cell may hold more than Python
        return ast.parse("")


@functools.lru_cache(maxsize=16)
def _checks_in(tree: ast.Module) -> dict[int, Check]:
    """By each line of the check's condition."""
    checks: dict[int, Check] = {}
    for statement in ast.walk(tree):
        match statement:
            case ast.If(test=condition, body=[ast.Raise(ast.Call(ast.Name(kind)))]) if kind in _REFUSALS:
                outcome, raises = _outcome(condition, wanted=False), getattr(builtins, kind)
            case ast.Assert(test=condition):
                outcome, raises = _outcome(condition, wanted=True), AssertionError
            case _:
                continue
        if outcome is not None:
            checks |= dict.fromkeys(range(statement.lineno, (condition.end_lineno or 0) + 1), Check(outcome, raises))
    return checks


def _outcome(condition: ast.expr, wanted: bool) -> bool | None:
    """The value for all the tensors in `condition` that gives it the `wanted` one, if there is one value."""
    match condition:
        case ast.UnaryOp(ast.Not(), operand):
            return _outcome(operand, not wanted)
        case ast.BoolOp(_, operands):
            outcomes = {_outcome(operand, wanted) for operand in operands}
            return outcomes.pop() if len(outcomes) == 1 else None
    return wanted


def catching_frame(frames: Iterable[FrameType], raised: type[Exception] | None) -> FrameType | None:
    """The first of `frames`, from the inside out, that would catch such an exception and go on. None is any kind."""
    for frame in frames:
        if not frame.f_code.co_exceptiontable:  # it has no `try` and no `with`
            continue
        for kinds, body in _handlers_around(frame):
            if raised is not None and not issubclass(raised, _classes(kinds, frame)):
                continue
            returns = any(isinstance(node, ast.Return | ast.Continue) for step in body for node in ast.walk(step))
            if returns or not (body and isinstance(body[-1], ast.Raise)):
                return frame
            if body[-1].exc is not None:  # it passes on another exception
                raised = None
    return None


def _handlers_around(frame: FrameType) -> Iterator[tuple[list[ast.expr], list[ast.stmt]]]:
    """For the line that `frame` is at, from the inside out: what each handler catches, and what it then runs."""
    for block in reversed(_blocks_in(_syntax_of(frame))):
        is_inside = block.body[0].lineno <= frame.f_lineno <= (block.body[-1].end_lineno or 0)
        if not is_inside or block.lineno < frame.f_code.co_firstlineno:
            continue
        if isinstance(block, ast.Try):
            yield from (([handler.type or ast.Name("Exception")], handler.body) for handler in block.handlers)
            continue
        for item in block.items:
            if isinstance(call := item.context_expr, ast.Call) and ast.unparse(call.func).endswith("suppress"):
                yield call.args, []


@functools.lru_cache(maxsize=16)
def _blocks_in(tree: ast.Module) -> list[ast.Try | ast.With]:
    """An outer one comes before those inside it."""
    return [node for node in ast.walk(tree) if isinstance(node, ast.Try | ast.With)]


def _classes(kinds: list[ast.expr], frame: FrameType) -> tuple:
    """Looks up what a handler names. What cannot be looked up might be any exception."""

    def look_up(kind: ast.expr) -> Any:
        match kind:
            case ast.Name(name):
                return (frame.f_builtins | frame.f_globals | dict(frame.f_locals)).get(name, Exception)
            case ast.Attribute(owner, name):
                return getattr(look_up(owner), name, Exception)
            case ast.Tuple(items):
                return tuple(map(look_up, items))
        return Exception

    return tuple(map(look_up, kinds))
