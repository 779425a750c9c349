"""The objects in PyTorch's pickles: storages, the tensors that view them, and modules."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from converters.common.errors import ConversionError
from converters.formats import pickles
from converters.formats.checkpoint import check_expansion
from converters.formats.pickles import Placeholder

_STORAGES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64",
    "Half": "float16", "BFloat16": "bfloat16", "Float": "float32", "Double": "float64",
    "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32",
}  # fmt: skip
_NEWER = ["uint16", "uint32", "uint64", *(f"float8_{k}" for k in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"))]

DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in (*_STORAGES.values(), *_NEWER)}


class Storage:
    """The elements behind some tensors. A legacy file fills `data` only after all tensors are built."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data

    def __setstate__(self, state: Any) -> None:
        raise ConversionError("the pickle tries to alter a storage")


class Tensor(Storage):
    """Tells a tensor from a NumPy array in the same file, which is not one."""

    requires_grad = True


class _OldParameter(Tensor):
    """Before PyTorch 0.4, a parameter was pickled with a state. In the oldest files, that has its tensor too."""

    def __init__(self, tensor: Tensor | None = None, *rest: Any) -> None:
        super().__init__(tensor.data if isinstance(tensor, Tensor) else np.empty(0, np.float32))

    def __setstate__(self, state: Any) -> None:
        if isinstance(state[0], Tensor):
            self.data = state[0].data


def storage_dtype(kind: Any) -> np.dtype:
    if not isinstance(kind, str):
        raise ConversionError(f"storages of type {kind.origin!r} are not supported")
    return DTYPES[kind]


def strided_view(storage: np.ndarray, offset: int, shape: Iterable[int], strides: Iterable[int]) -> np.ndarray:
    """A view of a flat `storage`, checked to lie inside it. `offset` and `strides` count elements."""
    shape, strides = tuple(shape), tuple(strides)
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min(offset, *shape, *strides, 0) < 0 or last >= storage.size:
        raise ConversionError(
            f"a tensor of shape {shape}, strides {strides} and offset {offset} "
            f"reaches outside its storage of {storage.size} elements"
        )
    check_expansion(f"a tensor of shape {shape}", math.prod(shape) * storage.itemsize, storage.nbytes)
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * storage.itemsize, [
        stride * storage.itemsize for stride in strides
    ])  # fmt: skip


def _rebuild(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor | Placeholder:
    if len(rest) > 2 and rest[2]:  # the lazy negation and conjugation flags
        return _unsupported("lazily conjugated or negated")
    tensor = Tensor(strided_view(storage.data, offset, shape, strides))
    tensor.requires_grad = not rest or rest[0] is not False
    return tensor


def _rebuild_with_dtype(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor | Placeholder:
    requires_grad, _, dtype, *flags = rest
    if not isinstance(dtype, str):
        return _unsupported(dtype.origin)
    return _rebuild(Storage(storage.data.view(DTYPES[dtype])), offset, shape, strides, requires_grad, None, *flags)


def _unsupported(kind: str, *arguments: Any) -> Placeholder:
    warnings.warn(f"Skipped a {kind} tensor: only dense tensors of plain numbers are read.", stacklevel=2)
    return Placeholder()


def _first(tensor: Any, *rest: Any) -> Any:
    return tensor


# A dtype stands as its name: a pickle could alter a NumPy dtype, but not a string.
GLOBALS: pickles.Globals = {
    **{f"torch.{name}": name for name in DTYPES},
    **{f"torch{device}.{kind}Storage": name for kind, name in _STORAGES.items() for device in ("", ".cuda")},
    "torch.storage.UntypedStorage": "uint8",
    "torch._utils._rebuild_tensor": _rebuild,
    "torch._utils._rebuild_tensor_v2": _rebuild,
    "torch._utils._rebuild_tensor_v3": _rebuild_with_dtype,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": lambda array, *rest: Tensor(array.value),
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, subclass, arguments, state: rebuild(*arguments),
    "torch.nn.parameter.Parameter": _OldParameter,
    "torch.autograd.variable.Variable": _OldParameter,
    "torch.jit._pickle.restore_type_tag": _first,
    **{f"torch.jit._pickle.build_{kind}list": _first for kind in ("int", "double", "bool", "tensor")},
    "torch._utils._rebuild_qtensor": lambda *_: _unsupported("quantised"),
    "torch._utils._rebuild_sparse_tensor": lambda *_: _unsupported("sparse"),
    "torch._utils._rebuild_nested_tensor": lambda *_: _unsupported("nested"),
    "torch._utils._rebuild_meta_tensor_no_storage": lambda *_: _unsupported("meta"),
}


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    """As `pickles.children`, but a module shows only what its state dict would."""
    fields = node.attributes if isinstance(node, Placeholder) else {}
    if not {"_parameters", "_buffers", "_modules"} <= fields.keys():
        return pickles.children(node)
    transient = fields.get("_non_persistent_buffers_set", ())
    buffers = [(name, buffer) for name, buffer in fields["_buffers"].items() if name not in transient]
    return [*fields["_parameters"].items(), *buffers, *fields["_modules"].items()]


def find_tensors(root: Any) -> dict[str, np.ndarray]:
    return pickles.find_tensors(root, lambda node: node.data if isinstance(node, Tensor) else None, _children)
