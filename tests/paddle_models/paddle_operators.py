"""Calls of Paddle's API that between them use every dense operator, over its options."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle_writer import raw, weight

_RNG = np.random.default_rng(0)


def floats(*shape):
    return (3 * _RNG.standard_normal(shape)).astype(np.float32)


def integers(low, high, *shape):
    return _RNG.integers(low, high, shape)


def each(module, names, *args):
    return [getattr(module, name)(*args) for name in names.split()]


def assigned(x, key, value):
    return paddle.static.setitem(x + 1, key, value)


def statistics(channels):
    return weight(channels), weight(channels, low=0.5), weight(channels), weight(channels)


def stored(value):
    initializer = paddle.nn.initializer.Constant(value)
    return paddle.static.create_parameter([1], "int32", default_initializer=initializer)


def data_norm(x, affine=None, **options):
    sums = {"BatchSize": weight(4, low=0.5), "BatchSum": weight(4), "BatchSquareSum": weight(4, low=0.5)}
    return raw("data_norm", {"X": x} | sums | (affine or {}), "Y Means Scales", **options)


X, Y, MATRIX = floats(2, 3, 4), floats(2, 3, 4), floats(5, 4)
IMAGE, VOLUME, SIGNAL = floats(2, 4, 7, 6), floats(2, 2, 4, 5, 3), floats(2, 4, 9)
A, B = integers(-9, 9, 3, 4), integers(1, 5, 3, 4)

BOTH = {
    "functions": (
        lambda x: each(
            paddle, "abs asinh atan ceil cos erf exp expm1 floor reciprocal sign sin square tanh trunc", x / 3
        ),
        X,
    ),
    "functions of a domain": (
        lambda x: [
            each(paddle, "acos asin atanh cosh erfinv log log10 log1p log2 logit rsqrt", F.sigmoid(x / 3)),
            each(paddle, "sinh sqrt tan", F.sigmoid(x / 3)),
            paddle.round(x.floor() / 4),
            paddle.acosh(x.abs() + 1.5),
            each(paddle, "isnan isinf isfinite", paddle.log(x.floor())),
        ],
        X,
    ),
    "activations": (
        lambda x: each(
            F,
            "relu relu6 silu swish hardswish hardsigmoid gelu mish selu softsign tanhshrink log_sigmoid softplus",
            x,
        ),
        X,
    ),
    "activations with options": (
        lambda x: [
            F.gelu(x, True), F.leaky_relu(x, 0.3), F.elu(x, 0.7), F.celu(x, 0.7), F.selu(x, 1.5, 2.0),
            F.softplus(x, 2, 3), F.hardtanh(x, -2.0, 1.0), F.hardsigmoid(x, 0.3, 0.4), F.hardshrink(x, 1.5),
            F.softshrink(x, 1.5), F.thresholded_relu(x, 0.5), paddle.stanh(x, 0.5, 2.0), F.softmax(x), F.softmax(x, 1),
            F.log_softmax(x, 0), F.prelu(x, weight(1)), F.prelu(x, weight(3)), F.prelu(x, weight(4), "NLC"), F.glu(x),
            F.maxout(x.reshape([-1, 6, 1, 2]), 2), F.maxout(x[None], 2, -1), paddle.logit(x, 0.1),
        ],
        X,
    ),
    "arithmetic": (
        lambda x, y: [
            each(paddle, "add subtract multiply divide maximum minimum remainder", x, y), x.abs() ** (y / 9), x**2,
            2 - x, 1 / x, -x, x * weight(3, 1), paddle.scale(x, 2.0, 0.5, False), paddle.add_n([x, y, x]),
            paddle.scale(x, y.mean()), paddle.clip(x, -1, 2), paddle.clip(x, max=y.mean()), paddle.assign(x),
            paddle.atan2(x, y), paddle.lerp(x, y, 0.3),
        ],
        X, Y,
    ),
    "integers": (
        lambda a, b: [
            a + b, a * 3 - 1, a % b, a // b, a**2, paddle.clip(a, min=0), paddle.clip(a, -2, 3), a.astype("float32"),
            each(paddle, "bitwise_and bitwise_or bitwise_xor", a, b), paddle.bitwise_not(a), F.one_hot(b, 6),
            F.sequence_mask(b, 6), F.sequence_mask(b, paddle.shape(a)[0], "bool"), (a > 0).sum(1),
        ],
        A, B,
    ),
    "logic": (
        lambda a, b: [
            each(paddle, "equal not_equal less_than less_equal greater_than greater_equal", a, b),
            each(paddle, "logical_and logical_or logical_xor", a > 0, b > 2), paddle.logical_not(a > 0),
            paddle.where(a > 0, a, b), (a > 0).all(1), (a > 5).any(0), paddle.masked_fill(a, b > 2, 7),
        ],
        A, B,
    ),
    "reductions": (
        lambda x: [
            each(paddle, "sum mean max min amax amin logsumexp", x), each(paddle, "sum mean max min prod", x / 3, 1),
            x.sum([0, -1], keepdim=True), paddle.prod(x / 3, [1, 2]), paddle.logsumexp(x, -1, True), x.argmax(1),
            x.argmin(),
            x.argmax(-1, keepdim=True), paddle.norm(x, 1, 1), F.normalize(x, axis=-1), x.var(1), x.std(),
            paddle.norm(x), paddle.norm(x, "fro", [1, 2]),
        ],
        X,
    ),
    "order": (
        lambda x: [
            x.cumsum(1), x.cumsum(), x.topk(2), x.topk(2, 1, largest=False), x.sort(1), x.argsort(descending=True),
            (x / 3).cumprod(1),
        ],
        X,
    ),
    "shapes": (
        lambda x: [
            x.reshape([0, -1]), x.reshape([paddle.shape(x)[0] * 3, -1]), x.reshape(paddle.shape(x).flip(0)),
            x.flatten(1),
            x.transpose([2, 0, 1]), x.unsqueeze([0, -1]), x.unsqueeze(1).squeeze([1, 2]), x[:, :1].squeeze(),
            paddle.shape(x), paddle.numel(x), x.tile([2, 1, 2]), x[:, :1].expand([-1, 5, -1]), x.flip([0, 2]),
            weight(3, 4).expand_as(x), x.roll([1, -2], [1, 2]), x.roll(5), x.tril(), x.triu(1),
            x.repeat_interleave(2, 1), x.diagonal(1, 1, 2), paddle.broadcast_tensors([x[:, :1], x[..., :1]]),
        ],
        X,
    ),
    "joining and splitting": (
        lambda x, y: [
            paddle.concat([x, y], -1), paddle.stack([x, y], 1), x.split(2, 2), x.split([1, -1, 1], -1), x.unbind(1),
            paddle.unstack(x, -1), paddle.meshgrid(x[0, 0], y[0, :, 0]),
        ],
        X, Y,
    ),
    "indexing": (
        lambda x, i: [
            x[1], x[:, -1], x[:, 1:, :-1], x[..., ::2], x[:, ::-1, 3:0:-2], x[0, :, ::2], x[:, None, 1],
            x[: paddle.shape(x)[0] - 1], paddle.gather(x, i[0], 2), paddle.index_select(x, i[1], 1),
            paddle.gather_nd(x, i), paddle.take_along_axis(x[0, :2], i[:2], 1), x[-1, ::2],
            [paddle.strided_slice(x, [2], [9], [end], [-1]) for end in (-1, -2, -5)], paddle.index_sample(x[0], i),
        ],
        X, integers(0, 2, 3, 2),
    ),
    "beams": (F.gather_tree, *np.random.default_rng(1).integers(4, size=(2, 5, 3, 4))),
    "assignment": (
        lambda x: [
            assigned(x, np.s_[:, 1], 2.5), assigned(x, np.s_[..., 1::2], x[..., :2]), assigned(x, np.s_[:, 0], x[:, 2]),
            assigned(x, np.s_[:, -1], 2.5), assigned(x, np.s_[:, ::-2], 2.5), assigned(x, np.s_[:, 1:-1:-1], 2.5),
        ],
        X,
    ),
    "scattering": (
        lambda x, i: [
            [paddle.put_along_axis(x, i, x[:, :1] * 2, 1, how) for how in ("assign", "add", "amax", "amin")],
            paddle.put_along_axis(x, i, x[:, :1] * 2, 1, "add", include_self=False),
            paddle.put_along_axis(x, -1 - i, x[:, :1] * 2, 1),
            paddle.scatter(x, i[:3, 0], x[:3] * 2), paddle.scatter(x, i[:, 0], x * 2, overwrite=False),
            paddle.index_put(x, (i[:3, 0],), x[2:]), paddle.index_put(x, (i[:, 0],), x, accumulate=True),
            paddle.index_put(x, (x > 0,), paddle.full([], 2.0)),
        ],
        MATRIX, np.array([[3], [0], [2], [0], [3]]),
    ),
    "neighbours": (
        lambda x, y: [
            each(paddle, "fmax fmin", x.log(), y[0]), F.rrelu(x, 0.1, 0.4, training=False), x.kthvalue(2, 1),
            paddle.crop(x, [1, 2, -1], [1, 0, 1]), F.affine_grid(x[:, :2, :3] / 3, [2, 1, 3, 5]),
            F.affine_grid(x[:, :2, :3] / 3, paddle.shape(y[:, None]).astype("int32"), align_corners=False),
        ],
        X, Y,
    ),
    "creation": (
        lambda x: [
            paddle.zeros_like(x), paddle.full_like(x, 3, "int32"), paddle.full([paddle.shape(x)[0], 2], 0.1),
            paddle.arange(paddle.shape(x)[0]), paddle.arange(0.5, 2, 0.5), paddle.linspace(0, 1, 5),
            x + paddle.to_tensor(Y[0]), x * paddle.to_tensor([1.0, 2.5, 3.0, 4.0]), paddle.full([2, 2], -np.inf),
            paddle.eye(3, 4),
        ],
        X,
    ),
    "products": (
        lambda x, m: [
            paddle.matmul(x, x, transpose_y=True), paddle.matmul(x, x, transpose_x=True), paddle.matmul(m, m[0]),
            paddle.matmul(x, weight(5, 4), transpose_y=True), paddle.bmm(x, x.transpose([0, 2, 1])),
            F.linear(x, weight(4, 2), weight(2)), paddle.addmm(weight(1, 2), m, weight(4, 2), 0.5, 2.0),
            paddle.einsum("bij,kj->bki", x, m), paddle.dot(m, m + 1), paddle.dot(m[0], m[1]), paddle.mv(m, m[0]),
            F.bilinear(m, m[:, 1:], weight(2, 4, 3), weight(1, 2)), paddle.inverse(m[:4] + 5 * paddle.eye(4)),
        ],
        X / 3, MATRIX / 3,
    ),
    "embedding": (lambda b: [F.embedding(b, weight(6, 3)), F.embedding(b, weight(6, 3), padding_idx=2)], B),
    "normalisation": (
        lambda x: [
            F.batch_norm(x, *statistics(4), epsilon=0.001), F.batch_norm(x, *statistics(6), data_format="NHWC"),
            F.batch_norm(x[:, :, 0, 0], *statistics(4)), F.layer_norm(x, 6, weight(6), weight(6)), F.layer_norm(x, 6),
            F.layer_norm(x, [7, 6], weight(42), weight(42), 0.001),
            F.instance_norm(x, weight=weight(4), bias=weight(4)),
            nn.GroupNorm(2, 4, weight_attr=nn.initializer.Uniform(), bias_attr=nn.initializer.Uniform())(x),
            nn.GroupNorm(3, 6, weight_attr=nn.initializer.Uniform(), data_format="NHWC")(x),
            F.dropout(x, 0.3, training=False), F.dropout(x, 0.3, training=False, mode="downscale_in_infer"),
        ],
        IMAGE,
    ),
    "convolution": (
        lambda x: [
            F.conv2d(x, weight(3, 4, 3, 2), weight(3), [2, 1], [1, 2], [1, 2]),
            F.conv2d(x, weight(6, 2, 3, 3), groups=2),
            F.conv2d(x, weight(8, 1, 3, 3), groups=4, padding=1), F.conv2d(x, weight(3, 4, 2, 3), padding=[0, 1, 2, 1]),
            F.conv2d(x, weight(3, 4, 2, 3), stride=2, padding="SAME"), F.conv2d(x, weight(3, 4, 2, 3), padding="VALID"),
            F.conv2d(x, weight(3, 4, 3, 3), padding="SAME", dilation=2),
            F.conv2d(x, weight(3, 6, 3, 3), weight(3), padding=1, data_format="NHWC"),
        ],
        IMAGE / 9,
    ),
    "transposed convolution": (
        lambda x: [
            F.conv2d_transpose(x, weight(4, 3, 3, 2), weight(3), 2, [1, 0], [1, 0]),
            F.conv2d_transpose(x, weight(4, 2, 2, 2), groups=2, dilation=2),
            F.conv2d_transpose(x, weight(4, 1, 3, 3), groups=4, stride=2, padding=[0, 1, 2, 1]),
            F.conv2d_transpose(x, weight(4, 3, 3, 3), stride=3, output_size=[22, 18]),
            F.conv2d_transpose(x, weight(6, 3, 2, 2), weight(3), data_format="NHWC"),
        ],
        IMAGE / 9,
    ),
    "one and three axes": (
        lambda x, v: [
            F.conv1d(x, weight(3, 4, 3), weight(3), 2, 1), F.conv1d(x, weight(3, 9, 2), weight(3), data_format="NLC"),
            F.conv1d_transpose(x, weight(4, 3, 3), weight(3), 2, 1),
            F.conv3d(v, weight(3, 2, 2, 3, 2), weight(3), 1, 1),
            F.conv3d_transpose(v, weight(2, 3, 2, 2, 2), stride=2), F.max_pool1d(x, 2), F.avg_pool3d(v, 2, 1),
            F.adaptive_avg_pool1d(x, 4), F.max_pool3d(v, 2, padding=1),
        ],
        SIGNAL / 9, VOLUME / 9,
    ),
    "pooling": (
        lambda x: [
            F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True), F.max_pool2d(x, 3, 2, "SAME"),
            F.max_pool2d(x, 2, 1, [0, 1, 1, 0]), F.max_pool2d(x, 2, data_format="NHWC"),
            F.max_pool2d(x, 2, return_mask=True), F.max_pool2d(x, 23), F.avg_pool2d(x, [2, 23]),
            F.avg_pool2d(x, 23, padding=1, exclusive=False),
            F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, exclusive=False), F.avg_pool2d(x, 3, 2, "SAME"),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, exclusive=False),
            F.avg_pool2d(x, 3, 2, [0, 1, 1, 0], exclusive=False), F.adaptive_avg_pool2d(x, [3, 4]),
            F.adaptive_avg_pool2d(x, 1, "NHWC"), F.adaptive_max_pool2d(x, [3, 4]),
        ],
        IMAGE,
    ),
    "padding and shuffling": (
        lambda x: [
            [F.pad(x, [1, 2, 0, 3], mode, 0.5) for mode in ("constant", "reflect", "replicate", "circular")],
            F.pad(x, [1, 0, 2, 1], data_format="NHWC"), F.pad(x, [0, 1, 1, 0, 0, 2, 3, 0], value=2.0),
            F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), F.unfold(x, [2, 3], 2, [1, 0, 2, 1], [2, 1]),
            F.pixel_unshuffle(x[:, :, 1:], 3),
        ],
        IMAGE,
    ),
    "resizing": (
        lambda x: [
            [F.interpolate(x, mode=mode, **size) for mode in ("nearest", "bilinear", "bicubic")
             for size in ({"size": [10, 4]}, {"scale_factor": [1.5, 0.7]}, {"size": [1, 9]})],
            F.interpolate(x, [9, 4], mode="bilinear", align_corners=True),
            F.interpolate(x, [9, 4], None, "bicubic", True),
            F.interpolate(x, scale_factor=1.7, mode="bilinear", align_mode=1),
            F.interpolate(x, paddle.shape(x)[2:] * 2),
            F.interpolate(x, [paddle.shape(x)[0], 5], mode="bilinear", data_format="NHWC"),
            F.interpolate(x[0], [9], mode="linear", data_format="NCW"),
            F.interpolate(x[None], [3, 9, 4], mode="trilinear", data_format="NCDHW"),
        ],
        IMAGE / 3,
    ),
    "sampling": (
        lambda x, grid: [
            F.grid_sample(x, grid), F.grid_sample(x, grid, padding_mode="border", align_corners=False),
            F.grid_sample(x, grid, "nearest", align_corners=False),
        ],
        IMAGE / 3, floats(2, 3, 5, 2) / 4,
    ),
    "windows beyond the image": (
        lambda x: [
            nn.AvgPool2D(7)(x), nn.MaxPool2D(7)(x), nn.AvgPool2D(7, exclusive=False)(x),
            F.max_pool2d(x, 7, return_mask=True), F.avg_pool2d(x, 7, ceil_mode=True), F.max_pool1d(x[0], 7),
            F.avg_pool2d(x, 7, padding="SAME"), F.avg_pool2d(x, [7, 2], data_format="NHWC"),
        ],
        IMAGE[:, :, :4, :4].copy(),
    ),
    "transposed with same padding": (
        lambda x: [
            F.conv2d_transpose(x, weight(4, 3, 3, 2), weight(3), padding="SAME"),
            F.conv2d_transpose(x, weight(4, 3, 4, 5), stride=[2, 3], padding="SAME"),
            F.conv2d_transpose(x, weight(6, 3, 3, 3), stride=2, padding="SAME", data_format="NHWC"),
        ],
        IMAGE / 9,
    ),
    "statistics and losses": (
        lambda x, y, i: [
            [paddle.dist(x, y[0], p) for p in (0, 1.5, 2, np.inf, -np.inf)], x.median(1, True), x.median(-1),
            paddle.lgamma(x.abs() + 1), paddle.digamma(x.abs() + 1),
            F.softmax_with_cross_entropy(x, i[..., None], ignore_index=1, return_softmax=True),
            F.softmax_with_cross_entropy(x, F.softmax(y, 1), soft_label=True, axis=1),
            paddle.searchsorted(x.sort(), y, right=True),
        ],
        X / 3, Y / 3, np.array([[1, 3, 0], [2, 2, 1]]),
    ),
    "adding at indices": (
        lambda x, i: [
            paddle.scatter_nd_add(x, i, x[:3, 0]), paddle.scatter_nd_add(x, i[:, :1], x[:3]),
            paddle.index_add(x, i[:, 0], 1, x[:, :3]), paddle.empty([paddle.shape(x)[0], 0]),
            paddle.static.Print(x, summarize=0),
        ],
        MATRIX, np.array([[3, 1], [0, 2], [3, 1]]),
    ),
    "stored sizes": (
        lambda x: [x.reshape([stored(0), stored(-1), 2]), x.unsqueeze(stored(1)), paddle.concat([x, x], stored(2))], X
    ),
    "shifts in time": (
        lambda x: [F.temporal_shift(x, 2, 0.3), F.temporal_shift(x, 4, 0.2, data_format="NHWC")],
        IMAGE.reshape(4, 7, 2, 6),
    ),
    "spectra": (
        lambda x, y: [
            each(paddle.fft, "rfft ihfft rfft2 fft ifftn", x), paddle.fft.rfft(x, axis=1, norm="ortho"),
            each(paddle.fft, "fft ifft2 irfft hfft", z := paddle.complex(x, y)), paddle.fft.irfft(z, 7, norm="forward"),
            each(paddle, "real imag conj angle abs as_real", z), paddle.as_complex(x[..., :2]),
        ],
        X / 9, Y / 9,
    ),
}  # fmt: skip

ONLY_PIR = {
    "gated": (lambda x, y: [F.swiglu(x), F.swiglu(x, y), paddle.round(x, 1)], X, Y),
    "medians": (
        lambda x: [x.median(-1, mode="min"), x.median(), x.median(keepdim=True), paddle.empty_like(x[:, :0])],
        X,
    ),
}

ONLY_DESC = {
    "broadcasting at an axis": (
        lambda x: [
            raw("elementwise_add", {"X": x, "Y": weight(4)}, axis=1),
            raw("elementwise_mul", {"X": x, "Y": x[:, :, 0, 0]}, axis=0),
            raw("elementwise_div", {"X": weight(4, 7), "Y": x}, axis=1),
        ],
        IMAGE,
    ),
    "older products": (
        lambda x: [
            raw("mul", {"X": x, "Y": weight(12, 2)}),
            raw("mul", {"X": x, "Y": weight(2, 2, 5)}, x_num_col_dims=2, y_num_col_dims=2),
            raw("matmul", {"X": x, "Y": x}, transpose_Y=True, alpha=0.5),
            raw("fc", {"Input": x, "W": weight(4, 5), "Bias": weight(5)}, in_num_col_dims=2, activation_type="relu"),
        ],
        X / 3,
    ),
    "older shapes": (
        lambda x: [
            raw("flatten2", {"X": x}, "Out XShape", axis=2),
            raw("expand", {"X": x}, expand_times=[1, 2, 1, 2]),
            raw("fill_constant_batch_size_like", {"Input": x}, shape=[3, -1], value=2.0, output_dim_idx=1, dtype=5),
            raw("top_k", {"X": x}, "Out Indices", k=2),
            raw("cumsum", {"X": x}, axis=1, exclusive=True, reverse=True),
            raw("norm", {"X": x}, "Out Norm", axis=1, epsilon=0.1),
            raw("affine_channel", {"X": x, "Scale": weight(4), "Bias": weight(4)}, data_layout="NCHW"),
            raw("prelu", {"X": x, "Alpha": weight(1, 4, 7, 6)}, mode="element"),
            raw("shuffle_channel", {"X": x}, group=2),
        ],
        IMAGE,
    ),
    "older resizing": (
        lambda x: [
            raw("pool2d", {"X": x}, ksize=[1, 1], pooling_type="max", global_pooling=True),
            raw("nearest_interp", {"X": x}, scale=1.5, interp_method="nearest", align_corners=False),
            raw("nearest_interp_v2", {"X": x}, out_h=10, out_w=4, interp_method="nearest", align_corners=True),
            raw("bilinear_interp", {"X": x}, scale=1.5, interp_method="bilinear", align_corners=False, align_mode=0),
        ],
        IMAGE / 3,
    ),
    "older layers": (
        lambda x, image: [
            raw("partial_concat", {"X": [x, -x]}, start_index=1, length=2),
            raw("partial_concat", {"X": [x, -x]}, start_index=-3),
            raw("partial_sum", {"X": [x, x * x]}, start_index=1),
            data_norm(x),
            data_norm(x, {"scale_w": weight(4), "bias": weight(4)}, enable_scale_and_shift=True),
            raw("lrn", {"X": image}, "Out MidOut", n=3, k=1.5, alpha=0.1),
            raw("row_conv", {"X": image[0], "Filter": weight(3, 6)}),
        ],
        MATRIX,
        IMAGE,
    ),
}
