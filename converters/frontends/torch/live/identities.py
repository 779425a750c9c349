"""Tells which value of the export a tensor started as, since a derivative by it counts all its uses from there on.

The exporter gives a tensor a new name each time an operator returns it as it is, as `x.float()` may. Our own capture
passes on an alias where a module gets a tensor twice, or returns its argument.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils.weak import WeakIdKeyDictionary

from converters.frontends.patching import patched

_FIRST_NAMES = WeakIdKeyDictionary()
"""For each tensor that has got another, its first proxy."""


@contextlib.contextmanager
def following_names() -> Iterator[None]:
    set_name = proxy_tensor.set_proxy_slot

    def noting(value: Any, tracer: Any, new: Any) -> None:
        if isinstance(value, torch.Tensor) and (old := proxy_tensor.get_proxy_slot(value, tracer, None)):
            schema = getattr(new.proxy.node.target, "_schema", None)
            if schema is not None and schema.is_mutable:  # it holds another value now
                start_anew(value)
            else:
                _FIRST_NAMES.setdefault(value, old)
        set_name(value, tracer, new)

    try:
        with patched(torch, "fx.experimental.proxy_tensor.set_proxy_slot", noting):
            yield
    finally:
        _FIRST_NAMES.clear()


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """A second name in the export, for what is one tensor to the model's code."""
    return counted_as(tensor, torch.ops.aten.alias.default(tensor))


def counted_as(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Returns `other`, by which a derivative is from now on one by `tensor`."""
    if mode := proxy_tensor.get_proxy_mode():
        _FIRST_NAMES[other] = _FIRST_NAMES.get(tensor) or proxy_tensor.get_proxy_slot(tensor, mode.tracer, None)
    return other


def start_anew(tensor: torch.Tensor) -> None:
    _FIRST_NAMES.pop(tensor, None)


@contextlib.contextmanager
def by_first_names(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Meanwhile the export records these tensors under the names that they started with."""
    names = proxy_tensor.get_proxy_mode().tracer.tensor_tracker
    present = [(x, names[x]) for x in tensors if _FIRST_NAMES.get(x)]
    for x, _ in present:
        names[x] = _FIRST_NAMES[x]
    try:
        yield
    finally:
        for x, name in present:
            names[x] = name
