"""Moves what a loop's body would compute again at every turn out of the loop. XLA may, but does not promise to."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

_PRODUCTS = ("dot_general", "cond", "checkpoint", "remat2")
"""The product of a quantised layer lies inside one of the last three."""
_QUANTIZED = ("int2", "int4", "uint4", "int8", "float4", "float8")


def hoisted(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Computes now what `function` makes from its closure alone, and returns a function that does the rest.

    In a decoder, that is the keys and the values of the encoder's output, and any cast or rounding of a weight.
    """
    traced, result = jax.make_jaxpr(function, return_shape=True)(*examples)
    jaxpr = traced.jaxpr
    weights = set(jaxpr.constvars)
    products = (equation for equation in jaxpr.eqns if equation.primitive.name == "dot_general")
    factors = {variable for product in products for variable in _variables(product.invars)}

    # Outside the loop, quantised weights would all be held as floats.
    expanded = {x for x in weights if str(getattr(x.aval, "dtype", "")).startswith(_QUANTIZED)}

    varying, before, inside = set(jaxpr.invars), [], []
    for equation in jaxpr.eqns:
        operands = _variables(equation.invars)
        if not varying.isdisjoint(operands):
            varying.update(equation.outvars)
            inside.append(equation)
            continue
        before.append(equation)
        if equation.primitive.name not in _PRODUCTS and not expanded.isdisjoint(operands):
            expanded.update(equation.outvars)
            inside.append(equation)
        # XLA folds the transpose of a weight into a product beside it. Outside the loop, it would make a copy.
        elif equation.primitive.name == "transpose" and equation.outvars[0] in factors and operands[0] in weights:
            inside.append(equation)

    made_inside = {*jaxpr.invars, *(variable for equation in inside for variable in equation.outvars)}
    read_inside = _variables([*(variable for equation in inside for variable in equation.invars), *jaxpr.outvars])
    shared = [variable for variable in dict.fromkeys(read_inside) if variable not in made_inside]
    debug_info = jaxpr.debug_info.with_unknown_names()
    prelude = jaxpr.replace(invars=[], outvars=shared, eqns=before, debug_info=debug_info)
    values = jaxpr_as_fun(ClosedJaxpr(prelude, traced.consts))()
    rest = jaxpr_as_fun(ClosedJaxpr(jaxpr.replace(constvars=shared, eqns=inside, debug_info=debug_info), values))
    return lambda *args: jax.tree.unflatten(jax.tree.structure(result), rest(*jax.tree.leaves(args)))


def _variables(atoms: Any) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
