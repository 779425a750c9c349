"""Runs product, softmax, product as one call of the attention kernel, whatever lies between them.

The pass for attention marks the first product. Its result is deferred, and so is that of each scaling, mask, softmax
and dropout after it, while `Scores` notes what was done. The second product then calls the kernel. This happens while
the graph runs, because only then are the shapes known. If they do not fit, the operators are computed one by one.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from converters.model.runtime.bands import CASTS, Found, constant_of, regroup
from converters.model.runtime.handles import Deferred, Handle, handles
from converters.model.runtime.masking import Added, Filled, Step, structured
from converters.ops import draws
from converters.ops.attention import attend
from converters.ops.registry import OPERATORS
from fusedops.kernels.dropout import Dropout

MARK = "starts_attention"
"""The keyword that the pass gives the first product."""

PRODUCTS = ("matmul", "bmm", "einsum")
SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
RESHAPES = ("view", "_unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "contiguous", "expand")


@dataclasses.dataclass(frozen=True)
class Scores:
    query: Any
    key: Any
    """`[..., keys, depth]`, with the query's leading axes, or with fewer heads."""
    scale: float = 1.0
    soft_cap: float | None = None
    steps: tuple[Step, ...] = ()
    is_normalized: bool = False
    dropout: Dropout | None = None

    @property
    def has_one_reader(self) -> bool:
        """The pass has checked this for each step before the softmax, so a write need not reach other views."""
        return not self.is_normalized


def _without_repeats(x: Handle) -> Any:
    """`[batch, heads, length, width]` with each head once, if it was expanded to serve a group of queries."""
    if (reshaped := x.base_through(RESHAPES[:-1])) and (expanded := reshaped[0].base_through(("expand",))):
        groups, source = reshaped[0].shape, expanded[0]
        if len(groups) == 5 and source.shape == (*groups[:2], 1, *groups[3:]):  # noqa: SIM102
            if x.shape == (groups[0], groups[1] * groups[2], *groups[3:]):
                return source.read()[:, :, 0]
    return x.read()


def _transposed_back(x: Handle) -> Any:
    if turned := x.base_through(("transpose", "permute", "mT")):
        base, take = turned
        tiny = np.empty(range(2, 2 + len(base.shape)), bool)
        if take(tiny).shape == tiny.mT.shape:
            return _without_repeats(base)
    return x.read().mT


def _letters(equation: str, operands: Any) -> list[str] | None:
    inputs, _, output = equation.replace(" ", "").partition("->")
    terms = [*inputs.split(","), output]
    is_plain = len(terms) == 3 and len(operands) == 2 and all(t.isalpha() and len(set(t)) == len(t) for t in terms)
    return terms if is_plain else None


def _arranged(array: Any, letters: str, wanted: str) -> Any:
    return array.transpose([letters.index(letter) for letter in wanted]) if sorted(letters) == sorted(wanted) else None


def start(name: str, args: tuple, kwargs: dict[str, Any]) -> Found | None:
    if name == "einsum":
        if (terms := _letters(*args[:2])) is None:
            return None
        (left, right, output), depth = terms, "".join(set(terms[0]) - set(terms[2]))
        query = _arranged(args[1][0].read(), left, output[:-1] + depth) if len(depth) == 1 else None
        key = _arranged(args[1][1].read(), right, output[:-2] + output[-1:] + depth)
        key_leading = None if key is None else key.shape[:-2]
    else:
        first, second = args[1:3] if name == "baddbmm" else args
        query, key = first.read(), _transposed_back(second) if len(second.shape) > 2 else None
        key_leading = second.shape[:-2]
    if query is None or key is None or query.ndim != key.ndim or query.ndim < 3 or query.shape[-1] != key.shape[-1]:
        return None
    if not all(size in (1, own) for size, own in zip(key_leading or (), query.shape, strict=False)):
        return None
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (query, key)):
        return None

    shape = (*query.shape[:-1], key.shape[-2])
    scores = Scores(query, key, scale=kwargs.get("alpha", 1))
    if name == "baddbmm" and (beta := kwargs.get("beta", 1)):
        scores = dataclasses.replace(scores, steps=(Added(args[0].snapshot(), beta, shape),))
    return Found(shape, jnp.result_type(query, key), scores)


def _number(value: Any) -> float | None:
    if isinstance(value, Handle):
        value = constant_of(value.read()) if math.prod(value.shape) == 1 else None
    return float(value) if isinstance(value, int | float) else None


def follow(name: str, args: tuple, kwargs: dict[str, Any]) -> Found | Handle | None:
    """The next step on the scores. A `Handle` is the finished result, and None means that this must be computed."""
    x = next((x for x in handles(args) if isinstance(x.structure, Scores)), None)
    if x is None:
        return None
    scores, dtype = x.structure, x.shape_and_dtype().dtype
    given = OPERATORS[name].signature.bind_partial(*args, **kwargs).arguments
    others = [value for value in given.values() if value is not x]
    if name in PRODUCTS:
        return _finish(name, args, x)
    if name == "dropout" and scores.is_normalized and scores.dropout is None:
        return dropped(x, draws.dropout_mask(given["rng"], given["p"]) if given["train"] else None)
    if name in CASTS and args[0] is x:
        stand_ins = (np.zeros((), y.shape_and_dtype().dtype) if isinstance(y, Handle) else y for y in args)
        cast = OPERATORS[name].function(*stand_ins, **kwargs).dtype
        return Found(x.shape, cast, scores) if jnp.issubdtype(cast, jnp.floating) else None
    if scores.is_normalized or any(jnp.broadcast_shapes(y.shape, x.shape) != x.shape for y in handles(others)):
        return None
    if name in SOFTMAXES and given["dim"] in (-1, len(x.shape) - 1):
        weights = jax.eval_shape(lambda y: OPERATORS[name].function(y, *args[1:], **kwargs), x.shape_and_dtype())
        return Found(x.shape, weights.dtype, dataclasses.replace(scores, is_normalized=True))

    scores = _modified(name, given, x, others)
    widths = (y.shape_and_dtype().dtype for y in handles(others) if y.shape and name != "masked_fill")
    floats = [width for width in widths if jnp.issubdtype(width, jnp.floating)]
    return None if scores is None else Found(x.shape, jnp.result_type(dtype, *floats), scores)


def _modified(name: str, given: dict[str, Any], x: Handle, others: list) -> Scores | None:
    scores, values = x.structure, list(given.values())
    step: Step | None = None
    if name in ("mul", "div", "true_divide") and len(values) == 2 and (name == "mul" or values[0] is x) and others:
        return _scaled(scores, others[0], is_divided=name != "mul")
    if name == "tanh" and scores.soft_cap is None and not scores.steps:
        return dataclasses.replace(scores, soft_cap=1.0)
    if name in ("add", "sub") and others and isinstance(others[0], Handle):
        alpha = given.get("alpha", 1)
        if values[0] is x or (name == "add" and alpha == 1):
            step = Added(others[0].snapshot(), alpha if name == "add" else -alpha, x.shape)
    elif name == "masked_fill" and values[0] is x and (value := _number(values[2])) is not None:
        step = Filled(values[1].snapshot(), True, value, x.shape)
    elif name == "where" and len(others) == 2 and (value := _number(others[1])) is not None:
        step = Filled(values[0].snapshot(), values[2] is x, value, x.shape)
    return step and dataclasses.replace(scores, steps=(*scores.steps, step))


def _scaled(scores: Scores, by: Any, is_divided: bool) -> Scores | None:
    if (number := _number(by)) is None:  # a learned temperature
        if not isinstance(by, Handle) or by.shape[-1:] not in ((), (1,)) or scores.steps or scores.soft_cap:
            return None
        factor = jax.lax.broadcast_to_rank(jnp.asarray(by.read(), scores.query.dtype), scores.query.ndim)
        return dataclasses.replace(scores, query=scores.query / factor if is_divided else scores.query * factor)
    if not 0 < number < math.inf:
        return None
    number = 1 / number if is_divided else number
    steps = tuple(
        step._replace(factor=step.factor * number)
        if isinstance(step, Added)
        else step._replace(value=step.value * number)
        for step in scores.steps
    )
    soft_cap = scores.soft_cap and scores.soft_cap * number
    return dataclasses.replace(scores, scale=scores.scale * number, soft_cap=soft_cap, steps=steps)


def are_weights(x: Any) -> bool:
    """Whether these are deferred weights to which dropout can still be applied."""
    scores = x.structure if isinstance(x, Handle) else None
    return isinstance(scores, Scores) and scores.is_normalized and scores.dropout is None


def dropped(weights: Handle, dropout: Dropout | None) -> Handle:
    """If the model also returns the weights, they are computed with the mask that the kernel draws."""
    if dropout is None:
        return weights
    before, scores = weights.snapshot(), dataclasses.replace(weights.structure, dropout=dropout)
    return Handle(
        Deferred(weights.shape, weights.shape_and_dtype().dtype, scores, lambda: dropout(before.read()), [before])
    )


def follow_view(name: str, base: Handle, take: Callable[[Any], Any]) -> Found | None:
    """Models put the batch and the heads on one axis for `bmm`, and part them again for the mask."""
    if name not in RESHAPES or not isinstance(scores := base.structure, Scores):
        return None
    view = jax.eval_shape(take, base.shape_and_dtype())
    if view.ndim < 3 or view.shape[-2:] != base.shape[-2:] or view.size != math.prod(base.shape):
        return None
    if view.shape != base.shape:
        key = scores.key
        if key.shape[-3] not in (1, base.shape[-3]):
            key = key.repeat(base.shape[-3] // key.shape[-3], axis=-3)
        query = scores.query.reshape(*view.shape[:-1], scores.query.shape[-1])
        scores = dataclasses.replace(scores, query=query, key=regroup(key, base.shape, view.shape))
    return Found(view.shape, view.dtype, scores)


def _finish(name: str, args: tuple, weights: Handle) -> Handle | None:
    scores, terms = weights.structure, _letters(*args[:2]) if name == "einsum" else None
    first, second = args[1] if terms else args[:2]
    if not scores.is_normalized or first is not weights:
        return None
    if terms:
        width = "".join(set(terms[1]) - set(terms[0]))
        result = terms[0][:-1] + width
        is_product = len(width) == 1 and sorted(result) == sorted(terms[2])
        value = _arranged(second.read(), terms[1], terms[0][:-2] + terms[0][-1] + width) if is_product else None
        leading = None if value is None else value.shape[:-2]
    else:
        value, leading = _without_repeats(second), second.shape[:-2]
    if value is None or value.ndim != len(weights.shape) or value.shape[-2] != weights.shape[-1]:
        return None
    if not all(size in (1, own) for size, own in zip(leading or (), weights.shape, strict=False)):
        return None
    if (mask := structured(scores.steps, weights.shape)) is None:
        return None

    mask = mask._replace(scoring=mask.scoring._replace(soft_cap=scores.soft_cap))
    output = attend(scores.query, scores.key, value, mask, scores.scale, scores.dropout, is_grouped=True)
    output = output.astype(jnp.result_type(weights.shape_and_dtype().dtype, value.dtype))
    return Handle(_arranged(output, result, terms[2]) if terms else output)
