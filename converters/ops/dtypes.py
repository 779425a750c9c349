"""How a graph names dtypes, and how they fit into those that JAX has."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from converters.common.errors import ConversionError

DtypeCode = int | str
"""TorchScript's number for a dtype, or NumPy's name."""

CODES = {
    0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 7: "float64",
    9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16",
}  # fmt: skip


class IntegerOverflow(ConversionError):
    """An integer needs the 64 bits that the source has for it."""

    def __init__(self, what: str, dtype: Any) -> None:
        super().__init__(
            f'{what}, which does not fit in {dtype}. Set `jax.config.update("jax_enable_x64", True)` first. That '
            "leaves the weights as they are, and `dtype=jnp.float32` keeps the floating-point inputs in 32 bits."
        )


def has_64_bits() -> bool:
    """Whether `jax_enable_x64` is set."""
    return jax.dtypes.canonicalize_dtype(np.int64) == np.int64


def to_dtype(code: DtypeCode | None, default: Any = None) -> Any:
    """The dtype that JAX computes in for `code`: 32 bits for 64, unless `jax_enable_x64` is set."""
    if code is None:
        return default
    if not isinstance(code, str) and code not in CODES:
        raise ConversionError(f"PyTorch's dtype number {code} is not supported")
    return jax.dtypes.canonicalize_dtype(jnp.dtype(code if isinstance(code, str) else CODES[code]))


def narrow(array: np.ndarray, what: str) -> np.ndarray:
    """`array` in the dtype that JAX has for it. JAX itself would wrap integers around in silence."""
    with np.errstate(over="ignore"):
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and narrowed.dtype != array.dtype and (lost := array[narrowed != array]).size:
        raise IntegerOverflow(f"{what} holds the {array.dtype} value {lost[0]}", narrowed.dtype)
    return narrowed
