"""Finds forms of transformers' losses that hold for any labels, and for any number of classes.

Two of them take a branch or a shape from the labels' values.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from converters.frontends.transformers.patches import without_cache
from converters.frontends.transformers.running import Inputs, are_equal, try_to_run
from converters.graph.builder import KEEP, Builder, rewrite
from converters.graph.dataflow import Dataflow
from converters.graph.nodes import Argument, Graph, Items, Node
from converters.graph.units import Shape


def for_any_classes(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """A cross entropy flattens its logits with the config's number of classes. Here it takes theirs."""
    flow = Dataflow(graph)
    views = {flow.producer(node.args[0], "view", "reshape") for node in graph.nodes if node.op == "cross_entropy_loss"}

    def rule(b: Builder, node: Node) -> Argument:
        if node not in views or shapes.get(node.args[0].name, ())[-1:] != node.args[1][-1:]:
            return KEEP
        logits, size = node.args
        return b.emit(node.op, logits, Items((*size[:-1], b.size(logits, -1))))

    return rewrite(graph, rule)


def problem_type_of(module: Any, inputs: Inputs) -> str | None:
    """The one that gives the same loss as the model does without any."""
    if not type(module).__name__.endswith("ForSequenceClassification") or module.config.problem_type is not None:
        return None
    outputs = try_to_run(module, inputs)
    for problem_type in ("single_label_classification", "regression", "multi_label_classification"):
        with without_cache(module):
            module.config.problem_type = problem_type
            if outputs is not None and are_equal(outputs, try_to_run(module, inputs)):
                return problem_type
    return None


def with_padded_ctc_targets(module: Any, inputs: Inputs) -> contextlib.AbstractContextManager:
    """CTC gets its labels end to end from `masked_select`, which `jit` cannot run. It also takes padded rows."""
    if not type(module).__name__.endswith("ForCTC") or "labels" not in inputs:
        return contextlib.nullcontext()
    outputs = try_to_run(module, inputs)
    with _SelectedFirst():
        is_same = outputs is not None and are_equal(outputs, try_to_run(module, inputs))
    return _SelectedFirst() if is_same else contextlib.nullcontext()


class _SelectedFirst(TorchFunctionMode):
    """Makes `masked_select` move the selected items to the start of their rows, and keep the others."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not torch.Tensor.masked_select:
            return func(*args, **kwargs or {})
        labels, mask = args
        return labels.gather(-1, torch.argsort((~mask).long(), dim=-1, stable=True))
