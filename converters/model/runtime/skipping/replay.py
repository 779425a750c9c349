"""Runs a traced model again, and tells each kernel which rows to compute."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jaxtyping import Array, Bool

from converters.model.runtime.skipping.analysis import Plan, Rows, Widened
from converters.model.runtime.skipping.jaxprs import apply, body_of, in_place_of, kernel_of
from converters.model.runtime.skipping.known import Known
from converters.model.runtime.skipping.losses import is_loss, output_layer_of
from converters.model.runtime.skipping.needs import NEVER, Need, Term, is_everything
from converters.model.runtime.skipping.unrounded import Unrounded
from fusedops.kernels import native
from fusedops.kernels.interception import hidden


class Replay:
    """`resolve` gives a need its final form."""

    def __init__(self, resolve: Callable[[Need], Need]) -> None:
        self._resolve = functools.cache(resolve)
        self._hints: dict[Rows, Bool[Array, "*rows"]] = {}
        self._calls: dict[tuple[Jaxpr, Plan], Callable[..., list[Array]]] = {}
        self._prepared: dict[Plan, Plan] = {}

    def prepare(self, plan: Plan) -> Plan:
        """Computes the masks, outside any inner `jit`, and drops the kernels that must compute all rows."""
        if plan not in self._prepared:
            parts = ((position, self._prepare_part(part)) for position, part in plan)
            self._prepared[plan] = tuple((position, part) for position, part in parts if part)
        return self._prepared[plan]

    def _prepare_part(self, part: Any) -> Any:
        if not isinstance(part, Rows):
            return part if part is Widened else self.prepare(part)
        rows = part._replace(need=self._resolve(part.need))
        if is_everything(rows.need):
            return None
        if rows not in self._hints:
            self._hints[rows] = jnp.broadcast_to(
                functools.reduce(jnp.logical_or, map(_selected, rows.need)), rows.shape
            )
        return rows

    @hidden()  # the trace has all that Qwix does
    def run(self, jaxpr: Jaxpr, plan: Plan, constants: Sequence[Any], *inputs: Any) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        parts, producers = dict(plan), dict[Any, JaxprEqn]()
        unrounded = Unrounded()

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for position, equation in enumerate(jaxpr.eqns):
            with in_place_of(equation):
                if parts.get(position) is Widened:
                    results: Sequence[Any] = unrounded.compute(equation, read)
                else:
                    results = unrounded.convert(equation, read) or self._equation(
                        equation, parts.get(position), read, producers
                    )
            values.update(zip(equation.outvars, results, strict=True))
            producers.update(dict.fromkeys(equation.outvars, equation))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: JaxprEqn, part: Any, read: Callable[[Any], Any], producers: Mapping) -> Sequence[Any]:
        operands = list(map(read, equation.invars))
        if isinstance(part, Rows):
            return _run_kernel(kernel_of(equation), operands, self._hints[part])
        if part and equation.primitive.name == "cond":
            numbers = range(len(equation.params["branches"]))
            branches = [self._body(equation, dict(part).get(branch, ()), branch) for branch in numbers]
            return jax.lax.switch(operands[0], branches, *operands[1:])
        if part:
            return self._call(equation, part)(*operands)
        if is_loss(equation) and (layer := output_layer_of(equation, producers)):
            return [layer.loss(read, *operands[1:])]  # XLA drops the logits unless something else reads them
        return apply(equation, *operands)

    def _body(self, equation: JaxprEqn, plan: Plan, branch: int = 0) -> Callable[..., list[Array]]:
        body, constants = body_of(equation, branch)

        def block(*inputs: Array) -> list[Array]:
            return self.run(body, plan, constants, *inputs)

        return block

    def _call(self, equation: JaxprEqn, plan: Plan) -> Callable[..., list[Array]]:
        block = self._body(equation, plan)
        if equation.primitive.name != "jit":
            return jax.checkpoint(block, policy=equation.params["policy"], prevent_cse=equation.params["prevent_cse"])
        return self._calls.setdefault((body_of(equation)[0], plan), jax.jit(block))  # equal blocks are traced once


def _selected(term: Term) -> Bool[Array, "*rows"]:
    if not isinstance(term.mask, Known):
        return jnp.asarray(term.places != NEVER)
    mask = jnp.ravel(term.mask.value)
    if np.array_equal(term.places.ravel(), np.arange(mask.size)):
        return mask.reshape(term.places.shape)
    return mask[term.places] & (term.places != NEVER)


def _run_kernel(kernel: Any, operands: list[Array], needed: Bool[Array, "*rows"]) -> Sequence[Array]:
    if isinstance(kernel, native.Attention):
        return native.run(dataclasses.replace(kernel, has_needed=True), *operands, needed)
    x, weights, own, *onto = operands
    return native.run(kernel, x, weights, own & needed, *onto)
