"""Records how transformers' own save turns the weights in memory into those of a checkpoint.

It renames many, and also splits, joins and transposes some, such as the stacked experts of a mixture. We let it do that
to tensors without values, and note which part of which memory each result is. `graph/checkpoint_layout.py` describes
the record, and repeats the steps in NumPy.
"""

import json
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.core_model_loading import revert_weight_conversion

from converters.graph.checkpoint_layout import Join, View

aten = torch.ops.aten


def record_layout(module: Any) -> str:
    """Returns JSON. It is empty if the weights are to be written as they are in memory."""
    weights = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in module.state_dict().items()}
    recorder = _Recorder(weights)
    try:
        with recorder:
            saved = revert_weight_conversion(module, dict(weights))
        views = {name: recorder.view_of(tensor) for name, tensor in saved.items()}
    except Exception:
        # The conversion computes new values, or has no reverse. transformers also reads the names that it has in
        # memory, and writes them itself with `save_original_format=False`.
        return ""
    if all(view == View(name) for name, view in views.items()):
        return ""
    return json.dumps({"joins": recorder.joins, "tensors": views})


class _Recorder(TorchDispatchMode):
    """Notes the operators that copy tensors. A view needs no note, as its strides say all about it."""

    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.joins: list[Join] = []
        self._bases: dict[StorageWeakRef, tuple[str | int, torch.Tensor]] = {
            _memory_of(tensor): (name, tensor) for name, tensor in weights.items()
        }

    def view_of(self, tensor: torch.Tensor) -> View:
        """Raises a `KeyError` for the result of an operator that does more than move values."""
        base, whole = self._bases[_memory_of(tensor)]
        if tensor.shape == whole.shape and tensor.is_contiguous():
            return View(base)
        return View(base, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if operator._schema.is_mutable:
            raise NotImplementedError(f"{operator} changes values")
        result = operator(*args, **(kwargs or {}))
        axis = args[1] if len(args) > 1 else 0
        if operator is aten.clone.default:
            return self._join([args[0][None]], 0, result)
        if operator is aten.cat.default:
            return self._join(args[0], axis, result)
        if operator is aten.stack.default:
            return self._join([part.unsqueeze(axis) for part in args[0]], axis, result)
        return result

    def _join(self, parts: list[torch.Tensor], axis: int, result: torch.Tensor) -> torch.Tensor:
        joined = torch.cat(parts, axis).contiguous()
        self._bases[_memory_of(joined)] = (len(self.joins), joined)
        self.joins.append(Join([self.view_of(part) for part in parts], axis))
        return joined.view(result.shape)


def _memory_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
