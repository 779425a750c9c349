"""Compares the logits that the loop chose from with those that `forward` gives for the finished text.

They are the same if each module sees only a token and those before it, and if the cache has kept all that it needs of
those. A module of the user's may break either, so for such a model each call of `generate` makes this comparison.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

EXCERPT_SIZE = 128


def excerpt(logits: Float[Array, "*batch vocabulary"]) -> Float[Array, "*batch _logits"]:
    """A few logits from all over the vocabulary. Keeping all for each step could take gigabytes."""
    tokens = np.linspace(0, logits.shape[-1] - 1, EXCERPT_SIZE).astype(int)
    return logits[..., tokens].astype(jnp.float32)


def match_forward(
    excerpts: Float[Array, "batch steps _logits"], expected: Float[Array, "batch steps vocabulary"],
    has_run: Bool[Array, " steps"], model: nnx.Module,
) -> Bool[Array, ""]:  # fmt: skip
    """Whether no step that has run differs by more than rounding explains."""
    seen, wanted = (jnp.nan_to_num(x, posinf=0, neginf=0) for x in (excerpts, excerpt(expected)))
    error, size = jnp.linalg.norm(seen - wanted, axis=-1), jnp.linalg.norm(wanted, axis=-1)
    return ~jnp.any((error > _tolerance(model, expected.dtype) * size) & has_run[None])


def _tolerance(model: nnx.Module, dtype: np.dtype) -> float:
    dtypes = [dtype, *(weight.dtype for weight in jax.tree.leaves(nnx.state(model, nnx.Param)))]
    computed = [model.dtype] if getattr(model, "dtype", None) else dtypes  # type: ignore[attr-defined]
    if any(jnp.issubdtype(each, jnp.floating) and jnp.dtype(each).itemsize < 4 for each in computed):
        return 1e-1
    # An accelerator multiplies float32 with fewer bits by default.
    return 1e-3 if jax.default_backend() == "cpu" else 2e-2
