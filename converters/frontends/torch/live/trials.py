"""Runs a live module on real tensors to learn something about it, and leaves it as it was."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from converters.frontends.torch.live.exporting import enclosed_by, without_drawing
from converters.frontends.torch.live.inputs import tensors_of
from converters.frontends.torch.live.observer import MODULE_TABLES

_WRITE = re.compile(r"[a-z]\w*[a-z]_|__i(add|sub|mul|truediv)__|__setitem__")

_SCALARS = (int, float, str, type(None))

_LARGEST_COPY = 2**18
"""Elements. A larger weight is not copied for a trial."""


class WeightWritten(Exception):
    pass


def memory_of(tensor: torch.Tensor) -> int:
    """The same for a tensor and all its views."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


@functools.cache
def _is_write(name: str) -> bool:
    return bool(_WRITE.fullmatch(name)) and name != "requires_grad_"


class ForbiddingWrites(TorchFunctionMode):
    """Raises `WeightWritten` before one of `tensors` is written to."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._memory = set(map(memory_of, tensors))

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        written = kwargs.get("out")
        if _is_write(name) or func == torch.Tensor.data.__set__:
            written = args[0] if args else kwargs.get("tensor")
        elif name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
            written = args[1]
        if isinstance(written, torch.Tensor) and memory_of(written) in self._memory:
            raise WeightWritten
        return func(*args, **kwargs)


@contextlib.contextmanager
def trial(module: Any, change: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> Iterator[None]:
    """Meanwhile the module holds copies of its tensors. Its large weights are shared instead, and cannot be written.

    `change` gives other values for a weight or a buffer.
    """
    shared = {weight for weight in module.parameters() if weight.numel() > _LARGEST_COPY}

    @functools.cache  # so that tied tensors stay tied
    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        values = change(tensor.detach() if tensor in shared else tensor.detach().clone())
        return torch.nn.Parameter(values, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else values

    tables, classes, preserved = dict[int, dict[Any, Any]](), set[type](), set[int]()
    with without_drawing(module), torch.enable_grad(), contextlib.ExitStack() as cleanup:
        for inner in module.modules():
            if isinstance(inner, torch.jit.ScriptModule):  # its tensors live in C++, and could not be put back
                shared.update(inner.parameters(), inner.buffers())
                continue
            for table in (inner._parameters, inner._buffers):
                table.update({name: stand_in(x) for name, x in table.items() if x is not None})
            tables |= {id(table): table for table in plain_tables(inner, with_class=type(inner) not in classes)}
            classes.add(type(inner))
            preserved.add(id(vars(inner)))  # by `without_drawing`
        for table in tables.values():  # many modules may share one, such as that of a config
            if id(table) not in preserved:
                cleanup.enter_context(restoring(table))
            table.update({name: _copied(table[name]) for name in table.keys() - MODULE_TABLES})
        with ForbiddingWrites(shared) if shared else contextlib.nullcontext():
            yield


def plain_tables(module: Any, with_class: bool = True) -> list[dict[Any, Any]]:
    """A module's attributes, those of each plain object that it holds, and dicts of tensors that its code shares."""
    attributes = [x for name, x in vars(module).items() if name not in MODULE_TABLES and not isinstance(x, _SCALARS)]
    if not (attributes or with_class):
        return [vars(module)]
    values = (x for x in attributes if not (callable(x) or inspect.ismodule(x) or torch.is_tensor(x)))
    objects = [vars(value) for value in values if hasattr(value, "__dict__")]

    members = [member for kind in own_classes(module) for member in vars(kind).values()] if with_class else []
    functions = filter(inspect.isfunction, (*members, *attributes))
    outer = [value for function in functions for value in _variables_of(function)]
    shared = {id(x): x for x in (*members, *outer) if isinstance(x, dict) and any(map(torch.is_tensor, x.values()))}
    return [vars(module), *objects, *shared.values()]


def own_classes(module: Any) -> list[type]:
    """Its class and the bases of that, except PyTorch's."""
    return [kind for kind in type(module).__mro__[:-1] if not kind.__module__.startswith("torch.")]


def _variables_of(function: Any) -> Iterator[Any]:
    """The values that it reads from its closure and from its file."""
    yield from enclosed_by(function)
    yield from map(function.__globals__.get, function.__code__.co_names)


@contextlib.contextmanager
def restoring(table: dict[str, Any]) -> Iterator[None]:
    contents = dict(table)
    try:
        yield
    finally:
        for name in table.keys() - contents.keys():
            del table[name]
        table.update(contents)


def _copied(value: Any) -> Any:
    """A tensor or a nest of them, with copies of those that are not weights. Anything else is returned as it is."""
    if isinstance(value, _SCALARS) or not any(type(x) is torch.Tensor for x in tensors_of(value)):
        return value
    return pytree.tree_map(lambda x: x.detach().clone() if type(x) is torch.Tensor else x, value)


def is_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they differ by no more than two ways of computing the same thing do."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not (first.is_floating_point() or first.is_complex()) or not first.numel():
        return torch.equal(first, second)
    tolerance = max(1e-4, 8 * torch.finfo(first.dtype).eps)
    largest = first.abs().nan_to_num(0, 0).max().item()
    return torch.allclose(first, second, rtol=0, atol=tolerance * largest, equal_nan=True)
