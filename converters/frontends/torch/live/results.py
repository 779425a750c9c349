"""Turns an object that a method returns, such as a VAE's distribution, into a nest that the exporter can follow."""

import contextlib
from typing import Any

import torch
from torch.utils import _pytree as pytree

from converters.frontends.torch.exported_signature import GAUSSIAN

_GAUSSIANS = ("DiagonalGaussianDistribution", "IdentityDistribution")
"""How the names of diffusers' classes end, whose sample is `mode() + std * noise`. The second has no `std`."""


class _Record:
    """It is no dict, because an output class that is given only a dict takes over its items."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields


class _Gaussian(_Record):
    pass


def _register(cls: type[_Record], name: str) -> None:
    pytree.register_pytree_node(
        cls,
        lambda record: (list(record.fields.values()), list(record.fields)),
        lambda values, keys: cls(dict(zip(keys, values, strict=True))),
        serialized_type_name=name,
    )


_register(_Record, "fusedops.Record")
_register(_Gaussian, GAUSSIAN)


def as_record(value: Any) -> Any:
    """An object becomes a record of its public attributes that hold tensors. Any other value stays as it is."""
    if isinstance(value, torch.Tensor) or not hasattr(value, "__dict__"):
        return value
    public = {name: pytree.tree_map(as_record, x) for name, x in vars(value).items() if not name.startswith("_")}
    fields = {name: x for name, x in public.items() if any(map(torch.is_tensor, pytree.tree_leaves(x)))}
    if not type(value).__name__.endswith(_GAUSSIANS):
        return _Record(fields) if fields else value
    fields["mean"] = value.mode()
    fields.setdefault("std", torch.zeros_like(fields["mean"]))
    with contextlib.suppress(AttributeError, IndexError):  # some have none, or one only for images
        fields["kl"] = value.kl()
    return _Gaussian(fields)
