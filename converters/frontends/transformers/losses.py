"""Two losses of transformers take a branch or a shape from the labels' values. This finds equal ones that do not."""

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from converters.frontends.transformers.patches import without_cache
from converters.frontends.transformers.running import Inputs, are_equal, try_to_run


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
