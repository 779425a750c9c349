"""Reads and runs the equations of a jaxpr."""

from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn

from fusedops.kernels.native.kernel import Kernel
from fusedops.kernels.native.primitives import forward_p

ELEMENTWISE = frozenset(
    """
    abs add add_any and atan2 ceil clamp convert_element_type copy cos cosh div eq erf erfc exp exp2 expm1 floor ge gt
    integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow reduce_precision rem round rsqrt
    select_n sign sin sinh sqrt square stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)

CALLS = frozenset({"jit", "checkpoint", "remat2"})
"""The primitives that only run their `jaxpr`."""


def body_of(equation: JaxprEqn, branch: int = 0) -> tuple[Jaxpr, list[Any]]:
    """The code of a call, a branch or a function with a custom derivative, and its constants."""
    params = equation.params
    body = params["branches"][branch] if "branches" in params else params.get("jaxpr") or params["call_jaxpr"]
    return getattr(body, "jaxpr", body), list(getattr(body, "consts", ()))


def unwrapped(equation: JaxprEqn) -> JaxprEqn:
    """If it calls a function that is one equation on the same operands, then that equation."""
    if equation.primitive.name not in ("jit", "custom_jvp_call"):
        return equation
    body, _ = body_of(equation)
    if len(body.eqns) != 1 or body.eqns[0].invars != body.invars or body.eqns[0].outvars != body.outvars:
        return equation
    return body.eqns[0]


def kernel_of(equation: JaxprEqn) -> Kernel | None:
    """The native kernel that it runs, if any. The steps of a derivative inside the model have other operands."""
    inner = unwrapped(equation)
    return inner.params["kernel"] if inner.primitive is forward_p and not inner.params["kernel"].saves else None


def in_place_of(equation: JaxprEqn) -> Any:
    """A context in which new equations get this one's name and traceback, for profiles and errors."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    return source_info_util.user_context(equation.source_info.traceback, name_stack=names)


def apply(equation: JaxprEqn, *operands: Any) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]
