"""Convolution, pooling, padding and resizing."""

from collections.abc import Sequence

from converters.common.errors import ConversionError
from converters.frontends.paddle.operators.layers import channels_back, channels_first
from converters.frontends.paddle.operators.onednn import with_fused_activation
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Sizes, Value
from converters.graph.nodes import Argument
from converters.ops.arguments import choose

Pairs = list[tuple[int, int]]


def _pairs(paddings: Sequence[int], algorithm: str, rank: int) -> Pairs | None:
    """The padding before and after each axis, or None if it depends on the input's size."""
    sides = list(paddings) if len(paddings) == 2 * rank else [side for side in paddings for _ in range(2)]
    explicit = list(zip(sides[::2], sides[1::2], strict=True))
    return choose("padding_algorithm", algorithm, {"EXPLICIT": explicit, "VALID": [(0, 0)] * rank, "SAME": None})


def _is_even(pairs: Pairs | None) -> bool:
    return pairs is not None and all(before == after for before, after in pairs)


def _from_last_axis(pairs: Pairs) -> list[int]:
    return [side for pair in reversed(pairs) for side in pair]


@rule("conv2d conv3d depthwise_conv2d fused_conv2d fused_conv3d", rows="x residual_data")
@with_fused_activation
def convolution(
    b: Emitter, x: Value, filter: Value, bias: Value | None = None, residual_data: Value | None = None, *,
    strides: list[int], paddings: list[int], dilations: list[int], groups: int = 1, padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW", fuse_residual_connection: bool = False,
) -> Argument:  # fmt: skip
    rank, y = len(strides), channels_first(b, x, data_format)
    pairs = _pairs(paddings, padding_algorithm, rank)
    if pairs is None:
        dilations = [1] * rank  # Paddle drops them
        y = b.emit("paddle.pad_same", y, list(filter.shape[2:]), strides)
    elif not _is_even(pairs):
        y = b.pad(y, _from_last_axis(pairs))
    padding = [before for before, _ in pairs] if pairs and _is_even(pairs) else [0] * rank
    y = b.convolution(y, filter, bias, strides, padding, dilations, False, [0] * rank, max(groups, 1))
    y = channels_back(b, y, x, data_format)
    return b.add(y, residual_data) if fuse_residual_connection else y


@rule("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", rows="x")
@rule("conv2d_transpose_bias", "", rows="x")
@with_fused_activation
def transposed_convolution(
    b: Emitter, x: Value, filter: Value, output_size: Sizes = (), *, strides: list[int], paddings: list[int],
    dilations: list[int], output_padding: Sequence[int] = (), groups: int = 1, padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW", bias: Value | None = None,
) -> Argument:  # fmt: skip
    rank, images = len(strides), channels_first(b, x, data_format)
    pairs = _pairs(paddings, padding_algorithm, rank)
    extra = list(output_padding) or [0] * rank
    if output_size:  # the most that it can ask for, to be cut below
        extra = [stride - 1 for stride in strides]
    if pairs is None:
        padding, dilations = [0] * rank, [1] * rank
    else:
        padding = [min(pair) for pair in pairs]
    y = b.convolution(images, filter, bias, strides, padding, dilations, True, extra, max(groups, 1))

    # A transposed convolution's padding is cut off its result.
    if pairs is None:
        y = b.emit("paddle.crop_same", y, b.size(images), list(filter.shape[2:]), strides)
    elif not _is_even(pairs):
        y = b.pad(y, _from_last_axis([(min(pair) - pair[0], min(pair) - pair[1]) for pair in pairs]))
    for axis, size in enumerate(output_size, 2):
        y = b.narrow(y, axis, 0, size)
    return channels_back(b, y, x, data_format)


def _fitted_window(b: Emitter, x: Argument, window: Sizes, pairs: Pairs) -> Sizes:
    """Paddle pools what is there, if the window is larger than the padded image."""
    padded = (b.add(b.size(x, axis), sum(pair)) for axis, pair in enumerate(pairs, 2))
    return [b.min(size, length) for size, length in zip(window, padded, strict=True)]


@rule("pool2d pool3d", rows="x", ksize="kernel_size")
def pool(
    b: Emitter, x: Value, kernel_size: Sizes, *, pooling_type: str, strides: list[int], paddings: list[int],
    global_pooling: bool = False, adaptive: bool = False, exclusive: bool = True, ceil_mode: bool = False,
    padding_algorithm: str = "EXPLICIT", data_format: str = "NCHW",
) -> Argument:  # fmt: skip
    rank, y = x.rank - 2, channels_first(b, x, data_format)
    is_max = choose("pooling_type", pooling_type, {"max": True, "avg": False})
    pairs = _pairs(paddings, padding_algorithm, rank)
    if pairs is not None and not (global_pooling or adaptive):
        kernel_size = _fitted_window(b, y, kernel_size, pairs)
    if global_pooling or adaptive:
        y = b.emit(f"adaptive_{pooling_type}_pool{rank}d", y, [1] * rank if global_pooling else kernel_size)
        y = b.getitem(y, 0) if is_max else y
    elif pairs is None or ceil_mode or not _is_even(pairs):
        y = b.emit("paddle.pool", y, is_max, kernel_size, strides, pairs, ceil_mode, exclusive)
    else:
        options = {} if is_max else {"count_include_pad": not exclusive}
        y = b.emit(f"{pooling_type}_pool{rank}d", y, kernel_size, strides, [before for before, _ in pairs], **options)
    return channels_back(b, y, x, data_format)


@rule("max_pool2d_with_index max_pool3d_with_index", outputs="Out Mask", rows="x", ksize="kernel_size")
def max_pool_with_index(
    b: Emitter, x: Value, *, kernel_size: list[int], strides: list[int], paddings: list[int],
    global_pooling: bool = False, adaptive: bool = False, ceil_mode: bool = False,
) -> Argument:  # fmt: skip
    rank = x.rank - 2
    if global_pooling or adaptive:
        return b.emit(f"adaptive_max_pool{rank}d", x, [1] * rank if global_pooling else kernel_size, into=2)
    if ceil_mode:
        raise ConversionError("ceil_mode=True is not supported together with the indices")
    window = _fitted_window(b, x, kernel_size, [(side, side) for side in paddings])
    return b.emit(f"max_pool{rank}d_with_indices", x, window, strides, paddings, into=2)


@rule("pad3d", rows="x", value="pad_value")
def pad3d(
    b: Emitter, x: Value, paddings: Sizes, *, mode: str = "constant", pad_value: float = 0.0, data_format: str = "NCDHW"
) -> Argument:
    return channels_back(b, b.pad(channels_first(b, x, data_format), paddings, mode, pad_value), x, data_format)


@rule("pad2d", rows="x")
def pad2d(
    b: Emitter, x: Value, paddings: Sizes, *, mode: str = "constant", pad_value: float = 0.0, data_format: str = "NCHW"
) -> Argument:
    mode = "replicate" if mode == "edge" else mode
    return pad3d(b, x, [*paddings[2:], *paddings[:2]], mode=mode, pad_value=pad_value, data_format=data_format)


_RESIZES = "nearest_interp linear_interp bilinear_interp trilinear_interp bicubic_interp"


@rule(_RESIZES + " " + _RESIZES.replace("interp", "interp_v2"), _RESIZES, rows="x")
def resize(
    b: Emitter, x: Value, out_size: Sizes = (), size: Sizes = (), scale: Sequence[float] | float = (), *,
    interp_method: str, out_d: int = 0, out_h: int = 0, out_w: int = 0, align_corners: bool = True, align_mode: int = 1,
    data_format: str = "NCHW",
) -> Argument:  # fmt: skip
    rank, y = x.rank - 2, channels_first(b, x, data_format)
    factors = list(scale) if isinstance(scale, Sequence) else [scale]
    factors = [] if size or out_size or min(factors, default=0) <= 0 else (factors * rank)[:rank]
    sizes = size or out_size or (None if factors else [out_d, out_h, out_w][-rank:])
    if factors and not isinstance(scale, Sequence):  # the first version takes only the sizes from its one factor
        sizes, factors = [b.int(b.mul(b.size(y, axis), scale)) for axis in range(2, x.rank)], []
    if interp_method == "nearest" and not align_corners:
        y = b.emit(f"upsample_nearest{rank}d", y, sizes, factors or None)
    else:
        half_pixel = align_mode == 0 or interp_method == "bicubic"
        y = b.emit("paddle.resize", y, sizes, factors, interp_method, align_corners, half_pixel)
    return channels_back(b, y, x, data_format)


@rule("grid_sampler", "grid_sample")
def grid_sample(
    b: Emitter, x: Value, grid: Value, *, mode: str = "bilinear", padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Argument:  # fmt: skip
    method = choose("mode", mode, {"bilinear": 0, "nearest": 1})
    outside = choose("padding_mode", padding_mode, {"zeros": 0, "border": 1, "reflection": 2})
    return b.grid_sampler(x, grid, method, outside, align_corners)


@rule("affine_grid", Theta="x")
def affine_grid(b: Emitter, x: Value, output_shape: Sizes, *, align_corners: bool = True) -> Argument:
    return b.affine_grid_generator(x, output_shape, align_corners)


@rule("pixel_shuffle", rows="x")
def pixel_shuffle(b: Emitter, x: Value, *, upscale_factor: int, data_format: str = "NCHW") -> Argument:
    return channels_back(b, b.pixel_shuffle(channels_first(b, x, data_format), upscale_factor), x, data_format)


@rule("pixel_unshuffle", rows="x")
def pixel_unshuffle(b: Emitter, x: Value, *, downscale_factor: int, data_format: str = "NCHW") -> Argument:
    return channels_back(b, b.pixel_unshuffle(channels_first(b, x, data_format), downscale_factor), x, data_format)


@rule("channel_shuffle shuffle_channel", rows="x", group="groups")
def channel_shuffle(b: Emitter, x: Value, *, groups: int, data_format: str = "NCHW") -> Argument:
    return channels_back(b, b.channel_shuffle(channels_first(b, x, data_format), groups), x, data_format)


@rule("unfold", rows="x")
def unfold(
    b: Emitter, x: Value, *, kernel_sizes: list[int], strides: list[int], paddings: list[int], dilations: list[int]
) -> Argument:
    top, left, bottom, right = paddings
    return b.im2col(b.pad(x, [left, right, top, bottom]), kernel_sizes, dilations, 0, strides)


@rule("temporal_shift")
def temporal_shift(
    b: Emitter, x: Value, *, seg_num: int, shift_ratio: float = 0.25, data_format: str = "NCHW"
) -> Argument:
    y = b.emit("paddle.temporal_shift", channels_first(b, x, data_format), seg_num, shift_ratio)
    return channels_back(b, y, x, data_format)
