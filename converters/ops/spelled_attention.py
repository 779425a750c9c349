"""The operator for attention that a source writes by hand: two products, and the steps between them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from converters.ops.attention import attend
from converters.ops.deferred import Deferred
from converters.ops.draws import Rng, dropout_mask
from converters.ops.logic import where
from converters.ops.masks import Mask, constant_of, regroup
from converters.ops.promotion import widened
from converters.ops.registry import OPERATORS, operator
from converters.ops.scores import Added, Change, Filled, as_mask, for_the_kernel
from fusedops.kernels.dropout import Dropout

Step = tuple[Any, ...]
"""The name of an operator or of one of `_OWN_STEPS`, and its arguments after the scores."""

MATMUL: Step = ("matmul",)
SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
RESHAPES = ("view", "_unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "expand")

_OWN_STEPS: dict[str, Any] = {
    "hide": lambda scores, mask, value: where(mask, value, scores),
    "keep": lambda scores, mask, value: where(mask, scores, value),
    "drop": lambda weights, dropout: dropout(weights) if dropout else weights,
    "call": lambda x, module, *others: module(x, *others),
}


@operator("fusedops.draw_dropout", mode_flag="train", rate="p")
def draw_dropout(p: float, train: bool, *, rng: Rng) -> Dropout | None:
    """For the step "drop"."""
    return dropout_mask(rng, p) if train else None


@operator("fusedops.attention", takes_masks=True)
def attention(
    query: Float[Array, "*batch queries depth"], key: Array, value: Float[Array, "*_batch keys width"],
    steps: Sequence[Step], *, transposes_key: bool = True, enable_gqa: bool = False,
    products: Sequence[Step] = (MATMUL, MATMUL),
) -> tuple[Float[Array, "*batch queries width"], Array | Deferred]:  # fmt: skip
    """Returns `weights @ value` and the weights, which are `query @ key.mT` after the steps.

    It calls the kernel if that can take the shapes and all steps. The weights are then computed only if they are read.
    With `enable_gqa`, each head of the keys and the values serves several neighbouring heads of the queries.
    """

    def per_head(x: Array) -> Array:
        return x.repeat(query.shape[-3] // x.shape[-3], -3) if enable_gqa else x

    @functools.cache
    def weights() -> Array:
        x = widened(_apply((*products[0], per_head(key).mT if transposes_key else key), query))
        for step in steps:
            x = _apply(step, x)
        return x.astype(value.dtype)

    scores = _Scores.of(query, key, transposes_key, enable_gqa) if all(p == MATMUL for p in products) else None
    if scores and all(scores.take(*step) for step in steps) and (output := scores.times(value)) is not None:
        return output, Deferred(scores.shape, value.dtype, weights)
    return _apply((*products[1], per_head(value)), weights()), weights()


def _apply(step: Step, x: Array) -> Array:
    name, *given = step
    operands = (operand.dense() if isinstance(operand, Mask) else operand for operand in given)
    return (_OWN_STEPS.get(name) or OPERATORS[name].function)(x, *operands)


def _has_batch_of(x: Array, shape: tuple[int, ...], is_grouped: bool) -> bool:
    batch = x.shape[: -3 if is_grouped else -2]
    return x.ndim == len(shape) > 2 and all(size in (1, own) for size, own in zip(batch, shape, strict=False))


@dataclasses.dataclass
class _Scores:
    """What the steps so far have made of the first product, in the kernel's terms."""

    query: Array
    key: Array
    is_grouped: bool
    shapes: list[tuple[int, ...]]
    """Models put the batch and the heads on one axis for `bmm`, and part them again for the mask."""
    scale: float = 1.0
    soft_cap: float | None = None
    changes: list[Change] = dataclasses.field(default_factory=list)
    is_normalized: bool = False
    dropout: Dropout | None = None

    @classmethod
    def of(cls, query: Array, key: Array, transposes_key: bool, is_grouped: bool) -> "_Scores | None":
        if not _has_batch_of(key, query.shape, is_grouped):
            return None
        key = key if transposes_key else key.mT
        fits = query.shape[-1] == key.shape[-1] and all(jnp.issubdtype(x.dtype, jnp.floating) for x in (query, key))
        return cls(query, key, is_grouped, [(*query.shape[:-1], key.shape[-2])]) if fits else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[-1]

    def take(self, name: str, *operands: Any) -> bool:
        """Notes one step. Returns whether the kernel can do it."""
        if name in RESHAPES:
            before = jax.ShapeDtypeStruct(self.shape, jnp.float32)
            after = jax.eval_shape(functools.partial(_apply, (name, *operands)), before)
            self.shapes.append(after.shape)
            is_regrouped = after.ndim > 2 and after.shape[-2:] == before.shape[-2:] and after.size == before.size
            return is_regrouped and not self.is_grouped
        if name == "drop" and self.dropout is None:
            (self.dropout,) = operands
            return self.is_normalized
        shapes = (getattr(operand, "shape", ()) for operand in operands)
        if self.is_normalized or jnp.broadcast_shapes(self.shape, *shapes) != self.shape:
            return False

        if name in SOFTMAXES:
            self.is_normalized = True
            return operands[0] in (-1, len(self.shape) - 1)
        if name in ("mul", "div"):
            return self._scale(operands[0], is_divided=name == "div")
        if name == "tanh" and self.soft_cap is None and not self.changes:
            self.soft_cap = 1.0
        elif name == "add" and (factor := constant_of(operands[1]) if operands[1:] else 1) is not None:
            term = np.array(operands[0]) if isinstance(operands[0], int | float) else operands[0]
            self.changes.append(Added(as_mask(term, self.shape), factor, self.shape))
        elif name in ("hide", "keep") and (value := constant_of(operands[1])) is not None:
            mask = as_mask(operands[0], self.shape)
            mask = mask if mask.inside.dtype == bool else as_mask(mask.compact() != 0, self.shape)
            self.changes.append(Filled(mask.region_of(name == "keep"), float(value), self.shape))
        else:
            return False
        return True

    def _scale(self, by: Any, is_divided: bool) -> bool:
        if (number := constant_of(by)) is None:  # a learned temperature goes into the queries
            if isinstance(by, Mask) or np.shape(by)[-1:] not in ((), (1,)) or self.changes or self.soft_cap:
                return False
            factor = regroup(jnp.asarray(by, self.query.dtype), self.shape, self.shapes[0])
            self.query = self.query / factor if is_divided else self.query * factor
            return True
        if not 0 < number < math.inf:
            return False
        number = 1 / number if is_divided else number
        self.scale *= number
        self.soft_cap = self.soft_cap and self.soft_cap * number
        self.changes = [
            x._replace(factor=x.factor * number) if isinstance(x, Added) else x._replace(value=x.value * number)
            for x in self.changes
        ]
        return True

    def times(self, value: Array) -> Array | None:
        """The second product. None if the kernel cannot compute it."""
        shape = max(self.shapes, key=len)
        fits = _has_batch_of(value, self.shape, self.is_grouped) and value.shape[-2] == shape[-1]
        if not (self.is_normalized and fits) or (mask := for_the_kernel(self.changes, shape)) is None:
            return None
        mask = mask._replace(scoring=mask.scoring._replace(soft_cap=self.soft_cap))
        query, key = (regroup(x, self.shapes[0], shape) for x in (self.query, self.key))
        output = attend(query, key, regroup(value, self.shape, shape), mask, self.scale, self.dropout, is_grouped=True)
        return output.reshape(*self.shape[:-1], value.shape[-1]).astype(value.dtype)
