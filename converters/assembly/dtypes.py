"""The dtypes that a model stores its weights in. Their origins keep the source's."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype

from converters.assembly.widening import widen
from converters.common.errors import ConversionError, InputError, printable
from converters.common.trees import walk
from converters.graph.provenance import TensorSpec
from converters.graph.variables import origin_of
from converters.model.interface import GraphModule, source_of
from converters.ops.dtypes import has_64_bits

HALF_PRECISION = frozenset({"float16", "bfloat16"})


def check_param_dtype(dtype: Dtype | None) -> None:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise InputError(f"`param_dtype` must be a floating-point dtype, but is {jnp.dtype(dtype).name}.")


def settle_dtypes(model: GraphModule, dtype: Dtype | None, param_dtype: Dtype | None, is_saved: bool) -> Dtype | None:
    """Prepares a model that is yet to be placed, and returns the dtype for its weights. With None, each keeps its own.

    A small update is rounded away when it is added to a weight in half precision, so those are widened by default.
    """
    weights = {path[:-1]: node.dtype.name for path, node in walk(model) if isinstance(node, nnx.Param)}
    source = source_of(model)
    if not (has_64_bits() or may_round_float64(dtype, param_dtype)):
        _check_float64(weights, source.signature.inputs if source and not is_saved else ())

    narrow = HALF_PRECISION.intersection(weights.values())
    if narrow and param_dtype is None and not is_saved:
        param_dtype = jnp.float64 if "float64" in weights.values() else jnp.float32
    computes_in = param_dtype if dtype is None else dtype
    if narrow and computes_in is not None and jnp.dtype(computes_in).itemsize >= 4:
        widen(model, narrow, jax.dtypes.canonicalize_dtype(computes_in))
    if param_dtype is not None:
        model.set_attributes(param_dtype=jax.dtypes.canonicalize_dtype(param_dtype), raise_if_not_found=False)
    return param_dtype


def may_round_float64(dtype: Dtype | None, param_dtype: Dtype | None) -> bool:
    """Whether the user has asked for a narrower dtype."""
    return any(given is not None and jnp.dtype(given).itemsize < 8 for given in (dtype, param_dtype))


def refuse_float64(what: str) -> NoReturn:
    raise ConversionError(
        printable(f"{what} has the precision of float64, which JAX would round to float32. ")
        + 'To keep it, set `jax.config.update("jax_enable_x64", True)` first. To accept the rounding, pass '
        "`dtype=jnp.float32`."
    )


def _check_float64(weights: Mapping[str, str], inputs: Sequence[TensorSpec]) -> None:
    for name, dtype in weights.items():
        if dtype == "float64":
            refuse_float64(f"The weight `{name}`")
    for spec in inputs:
        if spec.dtype in ("float64", "complex128"):
            refuse_float64(f"The input `{spec.name}`")


def stored_dtype(variable: nnx.Variable, source_dtype: Dtype, param_dtype: Dtype | None) -> np.dtype:
    dtype = source_dtype
    if param_dtype is not None and jnp.issubdtype(source_dtype, jnp.floating):
        if isinstance(variable, nnx.BatchStat | nnx.LoRAParam):  # narrowing these would round their updates away
            dtype = jnp.promote_types(source_dtype, param_dtype)
        elif (origin := origin_of(variable)) and origin.layout.is_complex:  # no complex dtype has narrower parts
            dtype = jnp.promote_types(param_dtype, jnp.float32)
        elif isinstance(variable, nnx.Param):
            dtype = param_dtype
    return jax.dtypes.canonicalize_dtype(dtype)
