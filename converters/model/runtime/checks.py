"""Checks of values that only the device knows. They raise from the compiled program, through a call of the host."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, Int

from converters.common.trees import nested_map
from fusedops.kernels.boundaries import is_exporting

Refuse = Callable[[], Any]
"""Raises the error."""


class _Pending(NamedTuple):
    trace: Any
    checks: list[tuple[Bool[Array, ""], Refuse]]


_PENDING: contextvars.ContextVar[_Pending | None] = contextvars.ContextVar("pending checks", default=None)


def zero_if(holds: Bool[Array, ""], refuse: Refuse) -> Int[Array, ""]:
    """Zero, or the error. XLA keeps the check just when it needs this result."""

    def check(holds: Bool[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        if not np.all(holds):  # under `vmap` both branches run
            refuse()
        return np.zeros(np.shape(holds), np.int32)

    def on_the_host(holds: Bool[Array, ""]) -> Int[Array, ""]:
        return jax.pure_callback(check, jnp.zeros((), np.int32), holds, vmap_method="expand_dims")

    return jax.lax.cond(holds, lambda holds: jnp.zeros((), np.int32), on_the_host, holds)


def defer(holds: Bool[Array, ""], refuse: Refuse) -> bool:
    """Has the running call make this check. Returns False if it cannot, as from inside a compiled loop."""
    pending = _PENDING.get()
    if pending is None or pending.trace != get_opaque_trace_state() or is_exporting():
        return False
    pending.checks.append((holds, refuse))
    return True


def call_with_checks(call: Callable[[], Any]) -> Any:
    """The arrays that `call` returns, each made to depend on the checks that it defers."""
    pending = _Pending(get_opaque_trace_state(), [])
    token = _PENDING.set(pending)
    try:
        outputs = call()
    finally:
        _PENDING.reset(token)
    if not pending.checks:
        return outputs
    one = 1 + sum(zero_if(holds, refuse) for holds, refuse in pending.checks)

    def checked(y: Any) -> Any:
        return y * jnp.asarray(one, y.dtype) if isinstance(y, jax.Array) else y  # a sum would not reach the gradient

    return nested_map(functools.partial(jax.tree.map, checked), outputs)
