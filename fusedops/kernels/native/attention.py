"""Flash attention."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.lax import PrecisionLike
from jaxtyping import Array

from fusedops.kernels.dropout import DropoutMask
from fusedops.kernels.native.kernel import Arrays, Kernel
from fusedops.kernels.native.library import gradient_of, opaque
from fusedops.kernels.scores import Masks, Scoring


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Kernel):
    """Of the query, the key and the value, each `[batch, length, heads, _]`, and then the leaves of `modifiers`."""

    modifiers: Any
    """The tree structure of the pair of `Masks` and `DropoutMask`."""
    scale: float
    scoring: Scoring
    precision: PrecisionLike
    has_needed: bool = False
    """Whether a last operand, of booleans `[batch, queries]`, marks the queries whose outputs matter. It is a hint:
    C++ gives the others arbitrary results and no gradient, and `fallback` ignores it."""

    def modifiers_in(self, operands: Arrays) -> tuple[Masks, DropoutMask | None]:
        return jax.tree.unflatten(self.modifiers, operands[3 : 3 + self.modifiers.num_leaves])

    def fallback(self, *operands: Array) -> Arrays:
        masks, dropout = self.modifiers_in(operands)
        return [self.in_xla(*operands[:3], masks, dropout, self.scale, self.scoring, self.precision)]

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        (batch, queries, heads, _), width = operands[0].shape, operands[2].shape[-1]
        types = (
            jax.ShapeDtypeStruct((batch, queries, heads, width), operands[0].dtype),
            opaque(batch, heads, queries, 2),
        )
        output, statistics = self.call_widened("attention", operands, types, **self._options(operands))
        return [output], [statistics]

    def backward(
        self, operands: Arrays, outputs: Arrays, saved: Arrays, d_outputs: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Array | None]:
        masks, _ = self.modifiers_in(operands)
        wanted_biases = wanted[3 + len(masks.keep) :]
        types = [*map(gradient_of, operands[:3]), *map(gradient_of, masks.add, wanted_biases)]
        gradients = self.call_widened(
            "attention_gradients", [*operands, *outputs, *saved, *d_outputs], types, **self._options(operands)
        )
        return *gradients[:3], *[None] * len(masks.keep), *gradients[3:]

    def _options(self, operands: Arrays) -> dict[str, Any]:
        masks, dropout = self.modifiers_in(operands)
        queries, keys, scoring = operands[0].shape[1], operands[1].shape[1], self.scoring
        options = {
            "scale": float(self.scale),
            "first_offset": -queries if scoring.first_offset is None else scoring.first_offset,
            "last_offset": keys if scoring.last_offset is None else scoring.last_offset,
            "soft_cap": float(scoring.soft_cap or 0),
            "hidden_score": float(scoring.hidden_score),
            "keeps_product": scoring.hidden_keeps == "product",
            "keeps_biases": scoring.hidden_keeps == "biases",
            "keep_masks": len(masks.keep),
            "biases": len(masks.add),
            "segments": masks.segments is not None,
            "dropout": dropout is not None,
            "needed": self.has_needed,
        }
        if dropout is not None:
            options |= {"threshold": dropout.threshold, "kept_scale": dropout.kept_scale}
        return options
