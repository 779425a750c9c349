"""The example inputs for a live module."""

import inspect
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.utils import _pytree as pytree

from converters.common.errors import ConversionError
from converters.frontends.signatures import in_signature_order, shapes_by_name


class Example(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    """In the order of `forward`'s signature, which becomes that of the converted model."""
    names: list[str]
    """Of `args`."""
    dynamic_shapes: dict[str, Any] | None = None
    """The user's, by name."""
    fixes_values: bool = False
    """Whether the model's code may read the values of these integer inputs, as `values.py` describes."""

    @property
    def by_name(self) -> dict[str, Any]:
        return dict(zip(self.names, self.args, strict=True)) | self.kwargs

    def map(self, change: Any) -> "Example":
        def changed(x: torch.Tensor) -> torch.Tensor:
            return change(x.detach()).requires_grad_() if x.requires_grad else change(x)

        args, kwargs = pytree.tree_map_only(torch.Tensor, changed, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)


_SCALARS = frozenset({bool, int, float, str, type(None), slice, torch.dtype, torch.device})


def tensors_of(nest: Any) -> list[torch.Tensor]:
    # This runs for each call of PyTorch that is observed, so the usual cases do without `pytree`.
    if isinstance(nest, torch.Tensor):
        return [nest]
    if type(nest) in (tuple, list, dict):
        found = []
        for item in nest.values() if isinstance(nest, dict) else nest:
            if isinstance(item, torch.Tensor):
                found.append(item)
            elif type(item) not in _SCALARS:
                found += tensors_of(item)
        return found
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def device_of(module: Any) -> torch.device:
    return next(
        (tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())), torch.device("cpu")
    )


def to_torch(value: Any, device: torch.device | None = None) -> Any:
    """Each becomes a tensor of its own: the exporter would take one that is passed twice for a single input."""
    if isinstance(value, jax.Array):  # its indices have 32 bits only because JAX's do
        return torch.tensor(np.asarray(value), dtype=torch.int64 if value.dtype == np.int32 else None, device=device)
    if isinstance(value, np.ndarray):
        return torch.tensor(value, dtype=torch.float32 if value.dtype == np.float64 else None, device=device)
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad and value.is_leaf)


def example_for(module: Any, args: tuple, kwargs: dict[str, Any], dynamic_shapes: Any) -> Example:
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ConversionError(f"A live module needs example inputs: `load_model(module, x)` ({error}).") from None
    names: list[str] = []
    for name, value in bound.arguments.items():
        is_variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{index}" for index in range(len(value))] if is_variadic else [name]
    names = names[: len(args)]

    device = device_of(module)
    args, ordered = pytree.tree_map(
        lambda value: to_torch(value, device), (args, in_signature_order(signature, kwargs))
    )
    return Example(args, ordered, names, shapes_by_name(dynamic_shapes, [*names, *kwargs]))
