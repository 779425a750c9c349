"""Goes backward through a traced model, and finds the rows that each product and each attention must compute."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jaxtyping import Array, Bool, Shaped

from converters.model.runtime.skipping.jaxprs import CALLS, ELEMENTWISE, body_of, kernel_of, unwrapped
from converters.model.runtime.skipping.known import Known, KnownValues
from converters.model.runtime.skipping.losses import is_loss
from converters.model.runtime.skipping.needs import (
    NOTHING,
    Need,
    Reason,
    Term,
    any_along,
    everything,
    moved,
    rows_of,
    union,
)
from converters.model.runtime.skipping.rules import RULES, Step, elementwise, mixing
from fusedops.kernels import native
from fusedops.kernels.devices import on_cpu
from fusedops.kernels.scores import Scoring

_HIDES = -1e9
"""A score this low gives a key no weight at all, provided that the query sees any other."""

_MIXING_KERNELS = native.BatchNorm, native.Convolution, native.MaxPool, native.Recurrence


class Rows(NamedTuple):
    """Those that one kernel must compute."""

    need: Need
    shape: tuple[int, ...]


class Widened:
    """An equation that a CPU runs better in float32 than in half precision: a convolution, or a broadcast.

    The gradient of a broadcast is a sum.
    """


Plan = tuple[tuple[int, "Rows | type[Widened] | Plan"], ...]
"""What to change in a jaxpr, by the positions of its equations. A call, and each branch, has a plan too."""


@dataclasses.dataclass
class Findings:
    """What `skip_padding` has to know."""

    key_masks: set[Hashable] = dataclasses.field(default_factory=set)
    meetings: set[Need] = dataclasses.field(default_factory=set)
    """The needs that have several terms."""
    reads_masks: bool = False
    """Whether any attention gets a mask, even one that is not understood."""
    has_kernels: bool = False
    mixes_inputs: bool = False


class Analysis:
    def __init__(self, values: KnownValues) -> None:
        self.values, self.findings = values, Findings()
        self._done: dict[Hashable, tuple[Plan, list[Need]]] = {}

    def run(self, jaxpr: Jaxpr, known: Sequence[Known | None], needs: Sequence[Need]) -> tuple[Plan, list[Need]]:
        """Takes what is known of the constants and inputs, and the needs of the results. Gives those of the inputs."""
        key = jaxpr, tuple(known), tuple(needs)  # so that equal blocks are analysed once
        if key not in self._done:
            self._done[key] = self._run(jaxpr, known, needs)
        return self._done[key]

    def _run(self, jaxpr: Jaxpr, known: Sequence[Known | None], needs: Sequence[Need]) -> tuple[Plan, list[Need]]:
        operands = self._known_operands(jaxpr, known)
        needed: dict[Any, Need] = {}

        def require(atoms: Sequence[Any], needs: Sequence[Need]) -> None:
            for atom, need in zip(atoms, needs, strict=True):
                if need and not isinstance(atom, Literal):
                    needed[atom] = union({*needed[atom], *need}) if atom in needed else need

        require(jaxpr.outvars, needs)
        plan: list[tuple[int, Any]] = []
        for position, equation in reversed(list(enumerate(jaxpr.eqns))):
            step = Step(equation, [needed.get(x, NOTHING) for x in equation.outvars], operands[position], self.values)
            self.findings.meetings.update(need for need in step.needs if len(need) > 1)
            if equation.effects:
                require(equation.invars, step.reads())
            elif any(step.needs) and not all(step.known):  # a mask is computed in full anyway
                part, operand_needs = self._step(step)
                require(equation.invars, operand_needs)
                plan += [(position, part)] if part else []
        return tuple(plan), [needed.get(atom, NOTHING) for atom in jaxpr.invars]

    def _known_operands(self, jaxpr: Jaxpr, given: Sequence[Known | None]) -> list[list[Known | None]]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
        found = []
        for equation in jaxpr.eqns:
            operands = [self.values.literal(x) if isinstance(x, Literal) else known.get(x) for x in equation.invars]
            found.append(operands)
            if results := self.values.results(equation, operands):
                known.update(zip(equation.outvars, results, strict=True))
        return found

    def _step(self, step: Step) -> tuple[Any, list[Need]]:
        name = step.equation.primitive.name
        if any(0 in shape for shape in step.shapes):
            return None, step.reads()
        if kernel := kernel_of(step.equation):
            self.findings.has_kernels = True
            return self._kernel(step, kernel)
        if is_loss(step.equation) or is_loss(step.equation, "linear_cross_entropy"):
            counts = step.known[2]
            return None, step.reads(frozenset({Term.of_mask(counts, (*step.shapes[2], 1))})) if counts else step.reads()
        if name in CALLS:
            return self._body(step)
        if name == "cond" and "branches_platforms" not in step.equation.params:  # as `remat=True` makes on a CPU
            return self._branches(step)
        if name == "custom_jvp_call" and unwrapped(step.equation).primitive.name == "dot_general":  # our own product
            return None, self._body(step)[1]
        if name == "custom_jvp_call":  # its derivative may read what the function itself does not
            needs = elementwise(step) if _is_elementwise(step.equation) else step.reads()
            return None, [union({*outer, *inner}) for outer, inner in zip(needs, self._body(step)[1], strict=True)]
        if name == "gather" and step.known[1]:
            self.findings.mixes_inputs |= len(step.result_shape) == 3 and _is_mixed(step.need)  # an embedding
        return Widened if _broadcasts_half(step) else None, RULES.get(name, Step.reads)(step)

    def _body(self, step: Step, branch: int = 0) -> tuple[Plan, list[Need]]:
        body, _ = body_of(step.equation, branch)
        return self.run(body, [*[None] * len(body.constvars), *step.known], step.needs)

    def _branches(self, step: Step) -> tuple[Plan, list[Need]]:
        without_index = step._replace(known=step.known[1:])
        plans, needs = [], [NOTHING] * len(without_index.known)
        for branch in range(len(step.equation.params["branches"])):
            plan, own = self._body(without_index, branch)
            plans.append((branch, plan))
            needs = [union({*first, *second}) for first, second in zip(needs, own, strict=True)]
        return tuple(plans), [step.reads()[0], *needs]

    def _kernel(self, step: Step, kernel: native.Kernel) -> tuple[Any, list[Need]]:
        if isinstance(kernel, native.Attention):
            return self._attention(step, kernel)
        if isinstance(kernel, native.LayerNorm):
            return None, step.reads(rows_of(step.need))
        if isinstance(kernel, native.Linear):
            rows = rows_of(step.need)
            self.findings.mixes_inputs |= _is_mixed(rows)
            needs = step.reads(rows)
            needs[3:] = [step.need for _ in needs[3:]]  # what the product is added to
            return Rows(moved(rows, lambda places: places[..., 0]), step.result_shape[:-1]), needs
        if isinstance(kernel, native.Convolution) and _is_half(step):
            return Widened, mixing(step)
        return None, mixing(step) if isinstance(kernel, _MIXING_KERNELS) else step.reads()

    def _attention(self, step: Step, kernel: native.Attention) -> tuple[Rows | None, list[Need]]:
        queries = any_along(step.need, (2, 3), Reason.READ)
        rows = Rows(moved(queries, lambda places: places[..., 0, 0]), step.result_shape[:2])
        masks, _ = kernel.modifiers_in(range(len(step.known)))  # type: ignore[arg-type]
        self.findings.reads_masks |= bool(masks.keep or masks.add)
        keys = self._visible_keys(step, kernel.scoring, masks)
        if keys is None:
            keys = everything(4, Reason.UNCLEAR if masks.keep or masks.add or masks.segments else Reason.POOLED)
        return rows, step.reads(queries, keys, keys)

    def _visible_keys(self, step: Step, scoring: Scoring, masks: Any) -> Need | None:
        """In place of each mask, `masks` has its position among the operands."""
        candidates = [(at, scoring.hidden_score) for at in masks.keep] + [(at, _HIDES) for at in masks.add]
        is_only_mask = len(candidates) == 1 and masks.segments is None
        for position, score in candidates:
            mask, (batch, heads, queries, keys) = step.known[position], step.shapes[position]
            if mask is None or keys != step.shapes[1][1] or score > _HIDES:
                continue
            is_causal = scoring.last_offset is not None
            if score == -np.inf:
                visible = mask if heads == queries == 1 else self.values.derived(_for_any_query, mask)
            elif is_only_mask and scoring.first_offset is None and (scoring.last_offset or 0) >= 0:
                visible = self.values.derived(_VISIBLE_OR_ALL[is_causal], mask)
            else:
                continue
            if queries == 1:  # a mask that differs among the queries may hide a real token from all of them
                self.findings.key_masks.add(visible)
            return frozenset({Term.of_mask(visible, (batch, keys, 1, 1))})
        return None


def _for_any_query(keep: Bool[Array, "batch heads queries keys"]) -> Bool[Array, "batch keys"]:
    return keep.any((1, 2))


def _visible_or_all(mask: Shaped[Array, "batch heads queries keys"], is_causal: bool) -> Bool[Array, "batch keys"]:
    """A finite score makes a query that sees no key attend to all of them."""
    is_kept = mask if mask.dtype == bool else ~(mask.astype(jnp.float32) <= _HIDES)
    is_seen = mask if mask.dtype == bool else mask.astype(jnp.float32) > _HIDES / 2
    sees_a_key = is_seen[..., :1] if is_causal else is_seen.any(-1, keepdims=True)
    return _for_any_query(is_kept | ~sees_a_key)


_VISIBLE_OR_ALL = [functools.partial(_visible_or_all, is_causal=is_causal) for is_causal in (False, True)]


def _is_half(step: Step) -> bool:
    return step.equation.outvars[0].aval.dtype in (jnp.bfloat16, jnp.float16)  # type: ignore[attr-defined]


def _broadcasts_half(step: Step) -> bool:
    if step.equation.primitive.name not in ("add", "mul", "broadcast_in_dim") or not on_cpu():
        return False
    sizes = (math.prod(shape) for shape, known in zip(step.shapes, step.known, strict=True) if not known)
    return _is_half(step) and any(size < math.prod(step.result_shape) for size in sizes)


def _is_mixed(need: Need) -> bool:
    return any(term.mask is Reason.MIXED and term.is_everything for term in need)


def _is_elementwise(equation: JaxprEqn) -> bool:
    if equation.primitive.name in (*CALLS, "custom_jvp_call"):
        shapes = {getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)} - {()}
        is_simple = len(equation.outvars) == 1 and len(shapes) <= 1
        return is_simple and all(map(_is_elementwise, body_of(equation)[0].eqns))
    is_of_scalar = equation.primitive.name == "broadcast_in_dim" and not equation.params["broadcast_dimensions"]
    return equation.primitive.name in ELEMENTWISE or is_of_scalar
