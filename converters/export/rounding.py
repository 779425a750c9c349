"""Chooses the dtype of an exported tensor. Nothing is rounded unless the user asks for a dtype."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype

from converters.common.errors import ConversionError, printable
from converters.common.processes import gather
from converters.formats.mapping import in_chunks


def fits_in(array: Any, dtype: Dtype) -> bool:
    """Whether that dtype holds each of its values exactly."""
    if array.dtype == dtype:
        return True
    array = gather(array)
    for chunk in in_chunks(array):  # a trained weight already fails in the first
        values = array[chunk]
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = values.astype(dtype).astype(array.dtype)
        if not (np.array_equal(rounded, values) or np.array_equal(rounded, values, equal_nan=True)):
            return False
    return True


def export_dtype(parts: Sequence[Any], source_dtype: str, asked: Dtype | None) -> np.dtype:
    """A float gets the dtype that was asked for. Otherwise it gets the source's if it fits, or keeps its own."""
    if asked is not None and jnp.issubdtype(source_dtype, jnp.floating):
        return jnp.dtype(asked)
    if jnp.issubdtype(source_dtype, jnp.inexact) and not all(fits_in(part, source_dtype) for part in parts):
        return np.result_type(*(part.dtype for part in parts))
    return jnp.dtype(source_dtype)


def rounded(name: str, array: np.ndarray, dtype: np.dtype, is_asked: bool) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, order="C", copy=False)
    if is_asked and cast is not array and (np.isfinite(cast) != np.isfinite(array)).any():
        raise ConversionError(printable(f"{name!r} now has values that do not fit in {dtype.name}."))
    return cast


def for_export(name: str, array: np.ndarray, source_dtype: str, asked: Dtype | None) -> np.ndarray:
    return rounded(name, array, export_dtype([array], source_dtype, asked), asked is not None)


def check_fits_program(name: str, array: np.ndarray, dtype: str) -> None:
    """A Paddle program computes in the dtype that it declares for a weight, so it cannot take a wider one."""
    if not fits_in(array, dtype):
        raise ConversionError(
            printable(
                f"The program holds {name!r} in {dtype}, which would round its new {array.dtype.name} values. Pass "
                "`round_weights=True` to `export_paddle` to accept that, or keep them with `save_model` or "
                "`export_onnx`."
            )
        )
