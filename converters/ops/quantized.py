"""The operators of quantised sources. They compute in floating point, and the gradient passes through the rounding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from converters.common.errors import ConversionError
from converters.ops.arguments import along, stored_axis
from converters.ops.draws import Rng
from converters.ops.products import linear
from converters.ops.promotion import widened
from converters.ops.recurrent import CELLS, advance
from converters.ops.registry import Updates, operator
from converters.ops.rounding import WeightRounding, nearest, steps_per_unit, straight_through
from converters.ops.training import dropout
from fusedops.kernels.cells import Carry, Cell
from fusedops.kernels.stacking import run_layers
from fusedops.quant import fake_quantize, scale_of


@operator("fusedops.round_weight")
def round_weight(weight: Array, rounding: WeightRounding) -> Array:
    return rounding(weight)


@operator("fusedops.round_activation", elementwise=True)
def round_activation(x: Array, ends: Array, full_range: bool = True) -> Array:
    """Rounds to the range from `ends[0]` to `ends[1]`, as `quantize` does."""
    ends = jnp.ravel(ends)  # the executor may have given it the axes of `x`
    return fake_quantize(x, scale_of(ends), unsigned=ends[0] >= 0, full_range=full_range)


@operator("fusedops.observe", elementwise=True)
def observe(x: Any, observer: Callable[[Array], None]) -> Any:
    """Only the copy of a model that calibration runs has this."""
    if jnp.issubdtype(jnp.result_type(x), jnp.floating):
        observer(x)
    return x


# Paddle. A range is given by its largest magnitude, and the gradient passes even where a value is out of range.


@operator("paddle.to_steps", elementwise=True)
def to_steps(x: Array, peak: Array, low: int, high: int, ties_away: bool) -> Array:
    """The integers, as floats."""
    per_unit = steps_per_unit(lax.stop_gradient(widened(peak)), high)
    scaled = jnp.broadcast_to(per_unit, x.shape) * widened(x)
    return straight_through(nearest(scaled, low, high, ties_away), scaled).astype(x.dtype)


@operator("paddle.round_to_steps", elementwise=True)
def round_to_steps(x: Array, peak: Array, low: int, high: int, ties_away: bool) -> Array:
    integers = to_steps(widened(x), peak, low, high, ties_away)
    return straight_through((integers * jnp.broadcast_to(peak, x.shape) / high).astype(x.dtype), x)


# PyTorch's fake quantisation. A range is given by a step and a zero point, and what is out of range gets no gradient.


def _round_affine(x: Array, step: Array, zero_point: Array, low: int, high: int) -> tuple[Array, Bool[Array, "..."]]:
    """Also returns which elements are in range. Autodiff gives the step and the zero point PyTorch's gradients."""
    whole = jnp.floor(zero_point)
    scaled = widened(x) * (1 / step) + (zero_point - whole)
    integers = straight_through(jnp.round(scaled), scaled) + whole
    is_inside = (low <= integers) & (integers <= high)
    kept = jnp.where(is_inside, integers, lax.stop_gradient(jnp.clip(integers, low, high)))
    return ((kept - zero_point) * step).astype(x.dtype), is_inside


def _fixed(number: ArrayLike) -> Array:
    return lax.stop_gradient(jnp.asarray(number, jnp.float32))


@operator("fake_quantize_per_tensor_affine_cachemask", elementwise=True)
def _per_tensor(x: Array, scale: ArrayLike, zero_point: ArrayLike, quant_min: int, quant_max: int) -> tuple:
    return _round_affine(x, _fixed(scale).reshape(()), _fixed(zero_point).reshape(()), quant_min, quant_max)


@operator("fake_quantize_per_channel_affine_cachemask")
def _per_channel(x: Array, scale: Array, zero_point: Array, axis: int, quant_min: int, quant_max: int) -> tuple:
    return _round_affine(x, along(_fixed(scale), axis, x), along(_fixed(zero_point), axis, x), quant_min, quant_max)


@operator(elementwise=True)
def fake_quantize_per_tensor_affine(
    x: Array, scale: ArrayLike, zero_point: ArrayLike, quant_min: int, quant_max: int
) -> Array:
    return _per_tensor(x, scale, zero_point, quant_min, quant_max)[0]


@operator()
def fake_quantize_per_channel_affine(
    x: Array, scale: Array, zero_point: Array, axis: int, quant_min: int, quant_max: int
) -> Array:
    return _per_channel(x, scale, zero_point, axis, quant_min, quant_max)[0]


@operator(elementwise=True)
def _fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
    x: Array, scale: Array, zero_point: Array, fake_quant_enabled: Array, quant_min: int, quant_max: int
) -> tuple[Array, Array]:
    y, is_inside = _per_tensor(x, scale, zero_point, quant_min, quant_max)
    is_off = fake_quant_enabled.reshape(()) == 0
    return jnp.where(is_off, x, y), is_inside | is_off


@operator()
def _fake_quantize_learnable_per_channel_affine(
    x: Array, scale: Array, zero_point: Array, axis: int, quant_min: int, quant_max: int, grad_factor: float = 1.0
) -> Array:
    step = straight_through(scale, scale * grad_factor)
    zero_point = straight_through(nearest(widened(zero_point), quant_min, quant_max), zero_point * grad_factor)
    return _round_affine(x, along(step, axis, x), along(zero_point, axis, x), quant_min, quant_max)[0]


@operator(elementwise=True)
def _fake_quantize_learnable_per_tensor_affine(
    x: Array, scale: Array, zero_point: Array, quant_min: int, quant_max: int, grad_factor: float = 1.0
) -> Array:
    y = _fake_quantize_learnable_per_channel_affine(x[None], scale, zero_point, 0, quant_min, quant_max, grad_factor)
    return y[0]


_SMALLEST_STEP = 6.1e-5


def step_and_zero_point(least: Array, most: Array, low: int, high: int, symmetric: bool = False) -> tuple[Array, Array]:
    """PyTorch's choice for values from `least` to `most`. Zero is always one of the steps."""
    least, most, count = jnp.minimum(least, 0), jnp.maximum(most, 0), high - low
    is_centred = symmetric & (least < 0) & (most > 0)
    step = jnp.where(is_centred, jnp.maximum(-least / (count // 2 + 1), most / (count // 2)), (most - least) / count)
    step = jnp.where(step == 0, 0.1, step)
    zero_point = jnp.where(is_centred, (low + high) / 2, low - least / step)
    return jnp.maximum(step, _SMALLEST_STEP), nearest(zero_point, low, high)


@operator(statistics=("running_min", "running_max", "scale", "zero_point"))
def fused_moving_avg_obs_fake_quant(
    x: Array, observer_on: Array, fake_quant_on: Array, running_min: Array, running_max: Array, scale: Array,
    zero_point: Array, averaging_const: float, quant_min: int, quant_max: int, ch_axis: int,
    per_row_fake_quant: bool = False, symmetric_quant: bool = False, *, channels_last: bool = False,
) -> Updates:  # fmt: skip
    """While its observer is on, the range follows the inputs in either mode."""
    axis = stored_axis(x, ch_axis, channels_last) % x.ndim if per_row_fake_quant else 0
    if per_row_fake_quant and running_min.size != x.shape[axis]:
        raise ConversionError("its observer has seen no input yet. Call the source once before you convert it")
    others = [other for other in range(x.ndim) if other != axis or not per_row_fake_quant]
    observes, rounds = observer_on.reshape(()) != 0, fake_quant_on.reshape(()) != 0

    def moved(old: Array, seen: Array) -> Array:
        seen = _fixed(seen).reshape(old.shape)
        return jnp.where(observes, jnp.where(jnp.isinf(old), seen, old + averaging_const * (seen - old)), old)

    least, most = moved(running_min, x.min(others)), moved(running_max, x.max(others))
    step, zero = step_and_zero_point(least.ravel(), most.ravel(), quant_min, quant_max, symmetric_quant)
    updates = {"running_min": least, "running_max": most}
    updates |= {"scale": jnp.where(rounds, step, scale), "zero_point": jnp.where(rounds, zero, zero_point)}
    y = fake_quantize_per_channel_affine(x, step, zero, axis, quant_min, quant_max)
    return Updates(jnp.where(rounds, y, x), updates)


# PyTorch's dynamic quantisation. Each product rounds its input to the range of that very input, over the whole batch.


@operator("fusedops.round_dynamically", elementwise=True)
def round_dynamically(x: Array, reduce_range: bool) -> Array:
    seen = _fixed(x)
    step, zero_point = step_and_zero_point(seen.min(initial=0), seen.max(initial=0), 0, 127 if reduce_range else 255)
    integers = nearest(seen * (1 / step) + zero_point, 0, 255)
    return straight_through(((integers - zero_point) * step).astype(x.dtype), x)


class _PackedLinear(NamedTuple):
    """The graph has rounded the weight already. A layer that is not int8 is float16, and leaves its input alone."""

    weight: Array
    bias: Array | None
    is_int8: bool


@operator("quantized.linear_dynamic", "quantized.linear_dynamic_fp16", weights=("packed",))
def linear_dynamic(x: Array, packed: Sequence[Any], reduce_range: bool = False) -> Array:
    weight, bias, is_int8 = _PackedLinear(*packed)
    return linear(round_dynamically(x, reduce_range) if is_int8 else x, weight, bias)


@operator("quantized.linear_relu_dynamic", "quantized.linear_relu_dynamic_fp16", weights=("packed",))
def linear_relu_dynamic(x: Array, packed: Sequence[Any], reduce_range: bool = False) -> Array:
    return jax.nn.relu(linear_dynamic(x, packed, reduce_range))


def _step(
    cell: Cell, x: Float[Array, "batch inputs"], hx: Array | Sequence[Array], w_ih: Sequence[Any], w_hh: Sequence[Any],
    b_ih: Array | None = None, b_hh: Array | None = None,
) -> Array | Carry:  # fmt: skip
    """As in PyTorch, the biases that count are those packed with the weights."""
    carry = tuple(hx) if isinstance(hx, list | tuple) else (hx,)
    by_input, by_state = linear_dynamic(x, w_ih, reduce_range=True), linear_dynamic(carry[0], w_hh, reduce_range=True)
    carry = advance(cell, by_input, by_state, carry)
    return carry if len(carry) > 1 else carry[0]


def _layers(
    cell: Cell, x: Float[Array, "_ _ inputs"], hx: Array | Sequence[Array], params: Sequence[Any], has_biases: bool,
    num_layers: int, p: float, train: bool, bidirectional: bool, batch_first: bool, *,
    lengths: Int[Array, " batch"] | None = None, rng: Rng,
) -> tuple[Array, ...]:  # fmt: skip
    """The state is rounded inside each step, which the scan of the float layers has no place for."""
    x = jnp.asarray(x.swapaxes(0, 1) if batch_first else x)
    states = hx if isinstance(hx, list | tuple) else [hx]
    lengths = jnp.full(x.shape[1], len(x)) if lengths is None else lengths
    live = jnp.arange(len(x))[:, None, None] < lengths.reshape(1, -1, 1)

    def run_cell(index: int, x: Array, reverse: bool) -> tuple[Array, Carry]:
        w_ih, w_hh, reduce_range = params[index]

        def step(carry: Carry, inputs: tuple[Array, Array]) -> tuple[Carry, Array]:
            by_input, is_live = inputs
            # Every range includes zero, so a row of zeros takes no part in it.
            by_state = linear_dynamic(jnp.where(is_live, carry[0], 0), w_hh, reduce_range)
            new = advance(cell, by_input, by_state, carry)
            return jax.tree.map(functools.partial(jnp.where, is_live), new, carry), jnp.where(is_live, new[0], 0)

        by_inputs = linear_dynamic(jnp.where(live, x, 0), w_ih, reduce_range)
        start = tuple(jnp.asarray(state, by_inputs.dtype)[index] for state in states)
        final, y = lax.scan(step, start, (by_inputs, live), reverse=reverse)
        return y, final

    y, final_states = run_layers(x, num_layers, bidirectional, run_cell, lambda x: dropout(x, p, train, rng=rng))
    return y.swapaxes(0, 1) if batch_first else y, *final_states


for _name, _cell in CELLS.items():
    operator(f"quantized.quantized_{_name}_cell_dynamic", weights=("w_ih", "w_hh"))(functools.partial(_step, _cell))
for _name in ("lstm", "gru"):
    _register = operator(f"quantized_{_name}", weights=("params",), mode_flag="train", rate="p")
    _register(functools.partial(_layers, CELLS[_name]))
