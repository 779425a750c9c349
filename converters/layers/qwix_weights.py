"""Reads what Qwix has made of a module's weights.

It puts a box of integers and scales in the place of a quantised weight, and an adapter's factors beside the weight.
"""

import sys
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype
from jaxtyping import Array

from fusedops.kernels.interception import current_rule, shown


def is_under_qwix(module: Any) -> bool:
    return isinstance(module, nnx.Module) and "qwix_path" in vars(module)


def is_being_set_up(module: nnx.Module) -> bool:
    """Whether this is the call with which Qwix adds its Variables."""
    return vars(module).get("disable_quant_stats_update", False)


def is_boxed(weight: Any) -> bool:
    return type(weight).__name__ == "WithAux"


def value_of(weight: Any, dtype: Dtype | None = None) -> Array:
    """Of a Variable or a box. The integers in a box are scaled in `dtype`, or else in the dtype of their scales."""
    if not is_boxed(weight):
        return weight.get_value()
    return sys.modules["qwix"].dequantize(weight.value.array.astype(dtype or weight.dtype))


def factors_of(module: Any, name: str) -> tuple[nnx.LoRAParam, nnx.LoRAParam] | None:
    members = vars(module) if is_under_qwix(module) else {}
    return (members[f"{name}_lora_a"], members[f"{name}_lora_b"]) if f"{name}_lora_a" in members else None


def is_changed(module: Any, name: str) -> bool:
    return is_under_qwix(module) and (is_boxed(vars(module).get(name)) or factors_of(module, name) is not None)


def is_transposed(module: nnx.Module, name: str) -> bool:
    """Whether Qwix was told that the weight has its inputs on the last axis."""
    return name in vars(module).get("qwix_transposed", ())


def operator_of(module: nnx.Module) -> str:
    return "conv_general_dilated" if isinstance(module, nnx.Conv) else "dot_general"


def rule_of(self: nnx.Module) -> Any:
    """While the model runs. Qwix takes the nearest variable named `self` for the module."""
    with shown():
        return current_rule(operator_of(self))


def with_qwix_adapter(module: Any, name: str, weight: Array) -> Array:
    """For code that reads a weight itself, where Qwix cannot add the update to a product."""
    if (factors := factors_of(module, name)) is None:
        return weight
    a, b = (factor[...] for factor in factors)
    rule = rule_of(module)
    update = rule.alpha / rule.rank * (jnp.tensordot(a, b, 1) if b.ndim == 2 else a @ b)
    return (weight + (update.mT if is_transposed(module, name) else update)).astype(weight.dtype)
