"""The operators of PaddleSlim's quantised models. A stored range stays fixed, as in inference."""

from converters.common.errors import ConversionError
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Scratch, Value
from converters.graph.nodes import Argument

_FLOAT8_LIMITS = (448, 57344)


def grid(bit_length: int = 8, round_type: int = 1, qmax: int | None = None) -> tuple[int, int, bool]:
    """The lowest and the highest integer, and whether ties go away from zero."""
    if qmax in _FLOAT8_LIMITS:
        raise ConversionError("it rounds to float8, and only integers are supported")
    high = qmax or 2 ** (bit_length - 1) - 1
    return (-high - 1, high, False) if round_type == 0 else (-high, high, True)


def _spread(b: Emitter, peaks: Value, x: Value, axis: int) -> Argument:
    """A negative axis means one range for the whole tensor."""
    return b.reshape(peaks, [] if axis < 0 else [-1, *[1] * (x.rank - x.axis(axis) - 1)])


def _peaks(b: Emitter, x: Value, axis: int) -> Value:
    x.require_dense()
    others = [other for other in range(x.rank) if other != axis]
    magnitudes = b.abs(b.detach(x))
    return Value(b.reshape(b.amax(magnitudes, others) if others else magnitudes, [-1]))


def _register_rounding(op: str, infix: str) -> None:
    """Each operator has a form that gives the integers, and a form that gives what they stand for."""

    @rule(f"fake_{infix}_abs_max", outputs="Out OutScale")
    def by_own_range(b: Emitter, x: Value, *, bit_length: int = 8, round_type: int = 1) -> tuple[Argument, Value]:
        return by_channel(b, x, bit_length=bit_length, round_type=round_type, quant_axis=-1)

    @rule(f"fake_channel_wise_{infix}_abs_max", outputs="Out OutScale")
    def by_channel(
        b: Emitter, x: Value, *, bit_length: int = 8, round_type: int = 1, quant_axis: int = 0
    ) -> tuple[Argument, Value]:
        peaks = _peaks(b, x, quant_axis)
        return b.emit(op, x, _spread(b, peaks, x, quant_axis), *grid(bit_length, round_type)), peaks

    @rule(f"fake_{infix}_range_abs_max", outputs="Out OutScale", rows="x", Iter="in_accum")
    @rule(f"fake_{infix}_moving_average_abs_max", outputs="Out OutScale", rows="x")
    def by_stored_range(
        b: Emitter, x: Value, in_scale: Value, in_accum: Scratch = None, in_state: Scratch = None, *,
        moving_rate: float = 0.9, window_size: int = 0, bit_length: int = 8, round_type: int = 1,
    ) -> tuple[Argument, Value]:  # fmt: skip
        return b.emit(op, x, _spread(b, in_scale, x, -1), *grid(bit_length, round_type)), in_scale


_register_rounding("paddle.to_steps", "quantize")
_register_rounding("paddle.round_to_steps", "quantize_dequantize")


@rule("moving_average_abs_max_scale", rows="x")
def observe(
    b: Emitter, x: Value, in_accum: Scratch = None, in_state: Scratch = None, *, moving_rate: float = 0.9
) -> Value:
    return x


@rule("fake_dequantize_max_abs dequantize_abs_max", rows="x")
def dequantize(b: Emitter, x: Value, scale: Value, *, max_range: float) -> Argument:
    return b.div(b.mul(x, b.reshape(scale, [1])), max_range)


@rule("fake_channel_wise_dequantize_max_abs", rows="x")
def dequantize_channels(
    b: Emitter, x: Value, scales: list[Value], *, quant_bits: list[int], quant_axis: int = 0, x_num_col_dims: int = 1
) -> Argument:
    """With two scales, `x` is a product of integers: the first scale is its weight's, and the second its input's."""
    axis = quant_axis if len(scales) == 1 else x_num_col_dims
    y = b.div(b.mul(x, _spread(b, scales[0], x, axis)), grid(quant_bits[0])[1])
    return y if len(scales) == 1 else dequantize(b, Value(y), scales[1], max_range=grid(quant_bits[1])[1])


# Paddle's kernels of the next two never read the zero point.


@rule("quantize_linear", rows="x")
def quantize_linear(
    b: Emitter, x: Value, scale: Value, zero_point: Scratch = None, in_accum: Scratch = None, in_state: Scratch = None,
    *, quant_axis: int = 0, bit_length: int = 8, qmin: int | None = None, qmax: int | None = None, round_type: int = 0,
    only_observer: bool = False, moving_rate: float = 0.9,
) -> Argument:  # fmt: skip
    if only_observer:
        return x
    return b.emit("paddle.to_steps", x, _spread(b, scale, x, quant_axis), *grid(bit_length, round_type, qmax))


@rule("dequantize_linear", rows="x")
def dequantize_linear(
    b: Emitter, x: Value, scale: Value, zero_point: Scratch = None, in_accum: Scratch = None, in_state: Scratch = None,
    *, quant_axis: int = 0, bit_length: int = 8, qmin: int | None = None, qmax: int | None = None, round_type: int = 0,
    only_observer: bool = False, moving_rate: float = 0.9,
) -> Argument:  # fmt: skip
    if only_observer:
        return x
    return b.div(b.mul(x, _spread(b, scale, x, quant_axis)), grid(bit_length, round_type, qmax)[1])
