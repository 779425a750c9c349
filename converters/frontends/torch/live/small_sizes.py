"""Finds the sizes of 0 and 1 for which an export is wrong, so that the converted model can refuse them.

The exporter takes every free size to be 2 or more, so it follows only one side of `if x.shape[0] == 1`. Often the other
side is just a shortcut to the same result. So wherever the code may go another way, the program and the module are both
run at that size, and compared.
"""

import functools
import itertools
import operator
import traceback
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from converters.frontends.torch.live.caches import Cache
from converters.frontends.torch.live.comparing import gives_the_same, noise
from converters.frontends.torch.live.exporting import Comparison, Export
from converters.frontends.torch.live.inputs import Example, tensors_of

Sizes = dict[Any, int]
"""For some of the exporter's symbols."""


class FreeAxis(NamedTuple):
    name: str
    """Of the input's tensor, in the program."""
    axis: int
    size: int
    """In the example."""


def traced_inputs(program: Any) -> dict[str, torch.Tensor]:
    """The tensors that the exporter ran the module on, in the order of the example's."""
    names = program.graph_signature.user_inputs
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    return {name: x for name, x in values.items() if name in names and isinstance(x, torch.Tensor)}


def free_axes(program: Any, example: Example) -> dict[Any, FreeAxis]:
    """For each of the exporter's symbols, the first axis whose size it is."""
    axes: dict[Any, FreeAxis] = {}
    for (name, traced), real in zip(traced_inputs(program).items(), tensors_of(example.by_name), strict=True):
        for axis, size in enumerate(traced.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                axes.setdefault(size.node.expr, FreeAxis(name, axis, real.shape[axis]))
    return axes


def wrong_sizes(module: Any, exported: Export, caches: list[Cache]) -> list[dict[FreeAxis, int]]:
    """Each item has sizes that must not occur together. The modules must be in the modes of the export."""
    axes = free_axes(exported.program, exported.example)
    usual = {symbol: axis.size for symbol, axis in axes.items()}
    comparisons = {*exported.comparisons, *_hidden_comparisons(exported.program)}

    def outcomes(sizes: Sizes) -> list[bool | None]:
        return [_outcome(comparison, usual | sizes) for comparison in comparisons]

    @functools.cache
    def agrees(symbols: frozenset, size: int) -> bool | None:
        sizes = usual | dict.fromkeys(symbols, size)
        try:
            return gives_the_same(module, exported.program, _resized(exported, sizes), caches)
        except Exception as error:
            # Either the module rejects this size on purpose, or the example has suffered from being cut down.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            own = (each for each in comparisons if each.code is frame.f_code)
            is_on_purpose = size == 1 and any(_outcome(each, sizes) != _outcome(each, usual) for each in own)
            return False if is_on_purpose else None

    def differs(symbols: frozenset, size: int) -> bool:
        # A mask of another batch size than its input's says nothing of the calls that people make.
        if agrees(symbols | _counterparts(symbols, axes), size) is not False:
            return False
        # If the two differ at the example's sizes as well, this size is not the cause.
        return agrees(symbols, size) is False and agrees(frozenset(), size) is True

    wrong: list[dict[Any, int]] = []
    for symbols in _groups(axes):
        at_zero, at_one, at_two = (dict.fromkeys(symbols, size) for size in (0, 1, 2))
        if any(known.items() <= at_one.items() for known in wrong):
            continue
        is_wrong = outcomes(at_one) != outcomes(at_two) and differs(frozenset(symbols), 1)
        if is_wrong:
            wrong.append(at_one)
        if outcomes(at_zero) != outcomes(at_one) and not any(known.items() <= at_zero.items() for known in wrong):
            is_wrong = differs(frozenset(symbols), 0)
        if is_wrong:
            wrong.append(at_zero)
    return [{axes[symbol]: size for symbol, size in sizes.items()} for sizes in wrong]


def looks_at_derived_sizes(exported: Export) -> bool:
    """Whether the code may go another way when a size that it has computed, such as that of a feature map, is 1."""
    comparisons = {*exported.comparisons, *_hidden_comparisons(exported.program)}
    pairs = [pair for each in comparisons for pair in ((each.first, each.second), (each.second, each.first))]
    return any(getattr(formula, "args", ()) and other in (0, 1, 2) for formula, other in pairs)


def _counterparts(symbols: Collection[Any], axes: Mapping[Any, FreeAxis]) -> set[Any]:
    """The sizes of other inputs that are equal to one of these in the example, and so may have to stay equal."""
    pairs = itertools.product((axes[symbol] for symbol in symbols), axes.items())
    return {symbol for own, (symbol, other) in pairs if other.size == own.size and other.name != own.name}


def _groups(axes: Mapping[Any, FreeAxis]) -> list[tuple]:
    """The sizes to shrink together, smaller groups first. One branch may lie behind another, so pairs count too."""
    groups = [{*group} for count in (1, 2, len(axes)) for group in itertools.combinations(axes, count) if group]
    groups += [group | _counterparts(group, axes) for group in groups]
    ordered = (tuple(symbol for symbol in axes if symbol in group) for group in groups)
    return sorted(dict.fromkeys(ordered), key=len)


def _hidden_comparisons(program: Any) -> Iterator[Comparison]:
    """Some operators compare a size with 1 themselves, and the shape of their result depends on that."""
    graphs = (inner.graph for inner in program.graph_module.modules() if isinstance(inner, torch.fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if node.op == "call_function"):
        name = node.target.__name__.partition(".")[0]
        operands = [operand.meta.get("val") for operand in node.all_input_nodes]
        sizes: Any = ()
        if name in ("sym_min", "sym_max"):
            sizes = operands
        elif name in ("squeeze", "squeeze_"):
            named = range(operands[0].ndim) if len(node.args) == 1 else pytree.tree_leaves(node.args[1])
            sizes = [operands[0].shape[axis] for axis in named if operands[0].ndim]
        elif name == "slice" and node.args[1:] and str(node.meta["val"].shape[node.args[1]]) == "2":
            sizes = [operands[0].shape[node.args[1]]]
        yield from (Comparison("__eq__", size.node.expr, 1) for size in sizes if isinstance(size, torch.SymInt))


def _evaluate(formula: Any, sizes: Sizes) -> float:
    return float(formula.subs(sizes) if hasattr(formula, "subs") else formula)


def _outcome(comparison: Comparison, sizes: Sizes) -> bool | None:
    method, first, second, _ = comparison
    try:
        return getattr(operator, method)(_evaluate(first, sizes), _evaluate(second, sizes))
    except (TypeError, ValueError, ZeroDivisionError, AssertionError):  # it depends on values, or has no result there
        return None


def _resized(exported: Export, sizes: Sizes) -> Example:
    """The example, cut down to `sizes`."""
    traced, generator = iter(traced_inputs(exported.program).items()), torch.Generator().manual_seed(1)

    def resize(x: torch.Tensor) -> torch.Tensor:
        name, symbolic = next(traced)
        for axis, size in enumerate(symbolic.shape):
            if isinstance(size, torch.SymInt):
                x = x.narrow(axis, 0, min(x.shape[axis], max(0, int(_evaluate(size.node.expr, sizes)))))
        # An example of zeros or ones can hide a difference. Only a mask is meant to be like that.
        is_uniform = x.is_floating_point() and x.numel() and x.min() == x.max()
        return x + noise(x, generator) if is_uniform and "mask" not in name else x.contiguous()

    return exported.example.map(resize)
