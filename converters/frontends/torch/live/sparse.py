"""Lets a module keep a sparse tensor, such as a graph's adjacency matrix, which the exporter cannot take.

For the capture it becomes a submodule with two ordinary buffers. A product with it gathers and sums, so its memory
stays that of the entries. Any other use makes it dense first.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from converters.frontends.observing import preserved

_PRODUCTS = ("_sparse_mm", "spmm", "dsmm", "mm", "mv", "matmul", "__matmul__")


class Sparse:
    """Takes the place of a sparse tensor in the model's code."""

    is_sparse = True

    def __init__(self, coordinates: torch.Tensor, entries: torch.Tensor, shape: torch.Size) -> None:
        self.coordinates, self.entries, self.shape = coordinates, entries, shape

    def to_dense(self) -> torch.Tensor:
        return self.entries.new_zeros(self.shape).index_put(tuple(self.coordinates), self.entries)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def indices(self) -> torch.Tensor:
        return self.coordinates

    def values(self) -> torch.Tensor:
        return self.entries

    def coalesce(self) -> "Sparse":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Sparse":
        return Sparse(self.coordinates, self.entries.to(*args, **kwargs), self.shape)

    def t(self) -> "Sparse":
        return Sparse(self.coordinates.flip(0), self.entries, torch.Size(self.shape[::-1]))

    def __matmul__(self, other: Any) -> torch.Tensor:
        if isinstance(other, Sparse) or other.ndim > 2 or len(self.shape) != 2 or self.entries.ndim != 1:
            return torch.matmul(*_dense((self, other)))
        rows, columns = self.coordinates
        terms = other.index_select(0, columns) * (self.entries if other.ndim == 1 else self.entries[:, None])
        return other.new_zeros(self.shape[0], *other.shape[1:]).index_add(0, rows, terms)

    T = property(t)
    _indices, _values, mm, matmul = indices, values, __matmul__, __matmul__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func.__name__ in _PRODUCTS and len(args) == 2 and not kwargs:
            left, right = args
            if isinstance(left, Sparse):
                return left @ right
            if left.ndim == 2:
                return (right.t() @ left.t()).t()
        return (torch.addmm if func.__name__ == "_sparse_addmm" else func)(*_dense(args), **_dense(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            return super().__getattr__(name)  # type: ignore[misc]
        return getattr(self.entries if name in ("dtype", "device") else self.to_dense(), name)


def _dense(nest: Any) -> Any:
    return pytree.tree_map_only(Sparse, Sparse.to_dense, nest)


class SparseBuffer(Sparse, torch.nn.Module):
    def __init__(self, tensor: torch.Tensor) -> None:
        torch.nn.Module.__init__(self)
        listed = tensor.detach().to_sparse_coo().coalesce()
        self.register_buffer("coordinates", listed.indices().clone(), persistent=False)
        self.register_buffer("entries", listed.values().clone(), persistent=False)
        self.shape = tensor.shape


@contextlib.contextmanager
def without_sparse_tensors(module: Any) -> Iterator[None]:
    """For buffers and plain attributes."""
    found = [
        (inner, name, x)
        for inner in module.modules()
        if not isinstance(inner, torch.jit.ScriptModule)
        for name, x in (*inner._buffers.items(), *vars(inner).items())
        if isinstance(x, torch.Tensor) and x.layout != torch.strided
    ]
    with preserved({str(index): inner for index, (inner, _, _) in enumerate(found)}):
        stand_ins = {x: SparseBuffer(x) for _, _, x in found}
        for inner, name, x in found:
            delattr(inner, name)
            inner.add_module(name, stand_ins[x])
        yield
