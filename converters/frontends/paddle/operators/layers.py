"""Products, embeddings, normalisation and dropout, spelled as the passes expect them."""

import math
from collections.abc import Sequence

from converters.common.errors import ConversionError
from converters.frontends.paddle.operators.onednn import activate, with_fused_activation
from converters.frontends.paddle.operators.shapes import reshape, unsqueeze
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Value
from converters.graph.nodes import Argument
from converters.graph.units import Tensor
from converters.ops.arguments import choose


def channels_first(b: Emitter, x: Value, data_format: str) -> Argument:
    return b.movedim(x, -1, 1) if data_format.endswith("C") and x.rank > 2 else x


def channels_back(b: Emitter, y: Argument, x: Value, data_format: str) -> Argument:
    return b.movedim(y, 1, -1) if data_format.endswith("C") and x.rank > 2 else y


@rule("matmul matmul_v2 bmm mv", "matmul bmm mv", rows="x", trans_x="transpose_x", trans_y="transpose_y", Vec="y")
@with_fused_activation
def matmul(
    b: Emitter, x: Value, y: Value, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0
) -> Argument:
    if transpose_x or y.rank > 2:
        x.require_dense()
    left = b.transpose(x, -1, -2) if transpose_x and x.rank > 1 else x
    if transpose_y and y.rank == 2 and isinstance(y.ref, Tensor):
        product = b.linear(left, y)
    else:
        product = b.matmul(left, b.transpose(y, -1, -2) if transpose_y and y.rank > 1 else y)
    product = b.scalar_as_declared(product) if x.rank == y.rank == 1 else product
    return product if alpha == 1 else b.mul(product, alpha)


def _reshaped(b: Emitter, x: Value, shape: Sequence[int]) -> Value:
    if not shape:
        return x
    x.require_dense()
    return Value(reshape(b, x, shape).ref, (None,) * len(shape))


def _permuted(b: Emitter, x: Value, order: Sequence[int]) -> Value:
    return Value(b.permute(x, list(order)), (None,) * len(order)) if order else x


@rule("fused_matmul")
def fused_matmul(
    b: Emitter, x: Value, y: Value, residual_data: Value | None = None, *, trans_x: bool = False, trans_y: bool = False,
    matmul_alpha: float = 1.0, fuse_activation: str = "", fuse_alpha: float = 0.0, fuse_beta: float = 0.0,
    fused_output_scale: float = 1.0, fused_reshape_x: Sequence[int] = (), fused_transpose_x: Sequence[int] = (),
    fused_reshape_y: Sequence[int] = (), fused_transpose_y: Sequence[int] = (), fused_reshape_out: Sequence[int] = (),
    fused_transpose_out: Sequence[int] = (),
) -> Value:  # fmt: skip
    """oneDNN's product also splits the heads of attention, and joins them again."""
    x = _permuted(b, _reshaped(b, x, fused_reshape_x), fused_transpose_x)
    y = _permuted(b, _reshaped(b, y, fused_reshape_y), fused_transpose_y)
    product = matmul(b, x, y, transpose_x=trans_x, transpose_y=trans_y, alpha=matmul_alpha)
    if residual_data is not None:
        product = b.add(product, residual_data)
    product = activate(
        b, product, fuse_activation=fuse_activation, fuse_alpha=fuse_alpha, fuse_beta=fuse_beta,
        fused_output_scale=fused_output_scale,
    )  # fmt: skip
    return _reshaped(b, _permuted(b, Value(product), fused_transpose_out), fused_reshape_out)


@rule("self_dp_attention")
def packed_attention(b: Emitter, x: Value, *, alpha: float, head_number: int) -> Argument:
    """`x` is `[batch, steps, 3, heads, depth]`, with the queries, the keys and the values on its third axis."""
    query, key, value = b.unbind(b.permute(x, [2, 0, 3, 1, 4]), 0, into=3)
    return b.transpose(b.scaled_dot_product_attention(query, key, value, scale=alpha), 1, 2)


@rule("fusion_repeated_fc_relu", outputs="_ Out", rows="x")
def repeated_fully_connected(b: Emitter, x: Value, w: list[Value], bias: list[Value]) -> Argument:
    y = x.ref
    for matrix, offset in zip(w, bias, strict=True):
        y = b.relu(b.add(b.matmul(y, matrix), offset))
    return y


@rule("fused_transpose")
def fused_transpose(
    b: Emitter, x: Value, *, axis: list[int], fused_squeeze2_axes: Sequence[int] = (),
    fused_unsqueeze2_axes: Sequence[int] = (), fused_reshape2_shape: Sequence[int] = (), scale: float = 1.0,
    shift: float = 0.0, output_data_type: str = "",
) -> Value:  # fmt: skip
    if (scale, shift) != (1, 0) or output_data_type not in ("", "fp32"):
        raise ConversionError("it also quantises its result; load the program from before oneDNN's passes")
    squeezed = Value(b.squeeze(x, list(fused_squeeze2_axes))) if fused_squeeze2_axes else x
    y = _permuted(b, squeezed, axis)
    return _reshaped(b, unsqueeze(b, y, fused_unsqueeze2_axes), fused_reshape2_shape)


@rule("mul", "matmul_with_flatten", rows="x")
def flat_matmul(b: Emitter, x: Value, y: Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Argument:
    left = x if x_num_col_dims == x.rank - 1 else b.flatten(x, x_num_col_dims)
    if y.rank == 2:
        return b.matmul(left, y)
    return b.tensordot(left, b.flatten(y, 0, y_num_col_dims - 1), [x_num_col_dims], [0])


@rule("fc", rows="x residual_data")
@with_fused_activation
def fully_connected(
    b: Emitter, x: Value, w: Value, bias: Value | None = None, residual_data: Value | None = None, *,
    in_num_col_dims: int = 1, activation_type: str = "", fuse_residual_connection: bool = False,
    fused_reshape2_shape: Sequence[int] = (),
) -> Argument:  # fmt: skip
    y = flat_matmul(b, x, w, x_num_col_dims=in_num_col_dims)
    if bias is not None:
        y = b.add(y, bias)
    if fuse_residual_connection:
        y = b.add(y, residual_data)
    y = activate(b, y, fuse_activation=activation_type)
    return _reshaped(b, Value(y, lengths=x.lengths), fused_reshape2_shape).ref


@rule("", "linear_v2")
def linear(b: Emitter, x: Value, weight: Value, bias: Value, *, transpose_weight: bool = False) -> Argument:
    return b.add(matmul(b, x, weight, transpose_y=transpose_weight), bias)


@rule("addmm", Input="start")
def addmm(b: Emitter, start: Value, x: Value, y: Value, *, beta: float = 1.0, alpha: float = 1.0) -> Argument:
    return b.addmm(start, x, y, beta=beta, alpha=alpha)


@rule("dot", rows="x y")
def dot(b: Emitter, x: Value, y: Value) -> Argument:
    return b.sum(b.mul(x, y), [-1], b.declared.shape[x.rank - 1 :] == (1,))  # before 2.5 it kept the axis


@rule("cos_sim", "", rows="x y")
def cosine_similarity(b: Emitter, x: Value, y: Value) -> Argument:
    return b.unsqueeze(b.cosine_similarity(b.flatten(x, 1), b.flatten(y, 1), 1, 0.0), 1)


@rule("bilinear_tensor_product", "bilinear", rows="x y")
def bilinear(b: Emitter, x: Value, y: Value, weight: Value, bias: Value | None = None) -> Argument:
    return b.bilinear(x, y, weight, bias)


@rule("inverse")
def inverse(b: Emitter, x: Value) -> Argument:
    return b.emit("linalg_inv", x)


@rule("einsum")
def einsum(b: Emitter, operands: list[Value], *, equation: str) -> Argument:
    return b.einsum(equation, operands)


@rule("lookup_table_v2", "embedding", rows="ids")
def embedding(b: Emitter, ids: Value, w: Value, *, padding_idx: int = -1) -> Argument:
    """The padding id gives zeros, whatever its row holds."""
    rows = b.embedding(w, ids, padding_idx)
    return rows if padding_idx == -1 else b.masked_fill(rows, b.unsqueeze(b.eq(ids, padding_idx), -1), 0.0)


@rule("lookup_table", rows="ids")
def embedding_of_column(b: Emitter, ids: Value, w: Value, *, padding_idx: int = -1) -> Argument:
    return embedding(b, Value(b.squeeze(ids, -1)), w, padding_idx=padding_idx)


def _mark_as_buffers(*statistics: Value) -> None:
    """Paddle stores statistics as parameters."""
    for statistic in statistics:
        if isinstance(statistic.ref, Tensor):
            statistic.ref.kind = "buffer"


@rule("batch_norm sync_batch_norm", "batch_norm sync_batch_norm_", rows="x")
def batch_norm(
    b: Emitter, x: Value, mean: Value, variance: Value, scale: Value | None = None, bias: Value | None = None, *,
    momentum: float = 0.9, epsilon: float = 1e-5, data_format: str = "NCHW", use_global_stats: bool = False,
    trainable_statistics: bool = False, is_test: bool = True, fuse_with_relu: bool = False,
) -> Argument:  # fmt: skip
    """Exporting sets `use_global_stats` on every layer, so it cannot mean that this one was frozen."""
    _mark_as_buffers(mean, variance)
    operands = channels_first(b, x, data_format), scale, bias
    if trainable_statistics and not use_global_stats:  # the batch's own statistics, even in inference
        x.require_dense()
        y = b.batch_norm(*operands, None, None, True, 0.0, epsilon)
    else:
        # Padding would enter the statistics of a LoD tensor's rows, so there they stay fixed.
        training = b.is_training(is_test or use_global_stats, "use_running_average") if x.lengths is None else False
        y = b.batch_norm(*operands, mean, variance, training, round(1 - momentum, 12), epsilon, unbiased=False)
    return channels_back(b, b.relu(y) if fuse_with_relu else y, x, data_format)


@rule("data_norm", "", rows="x")
def data_norm(
    b: Emitter, x: Value, batch_size: Value, batch_sum: Value, batch_square_sum: Value, scale_w: Value | None = None,
    bias: Value | None = None, *, epsilon: float = 1e-4, slot_dim: int = -1, enable_scale_and_shift: bool = False,
    summary_decay_rate: float = 1.0, sync_stats: bool = False, data_layout: str = "NCHW",
) -> Argument:  # fmt: skip
    """Normalises by sums over the training data. Paddle's parameter server updates those, and here they stay fixed."""
    if slot_dim > 0:
        raise ConversionError(f"slot_dim={slot_dim} is not supported")
    _mark_as_buffers(batch_size, batch_sum, batch_square_sum)
    y = b.mul(b.sub(x, b.div(batch_sum, batch_size)), b.sqrt(b.div(batch_size, batch_square_sum)))
    return b.add(b.mul(y, scale_w), bias) if enable_scale_and_shift else y


@rule("lrn", rows="x")
def local_response_norm(
    b: Emitter, x: Value, *, n: int = 5, k: float = 2.0, alpha: float = 1e-4, beta: float = 0.75,
    data_format: str = "NCHW",
) -> Argument:  # fmt: skip
    """Divides by a power of the sum of squares over `n` neighbouring channels."""
    images = channels_first(b, x, data_format)
    squares = b.pad(b.square(images), [0, 0, 0, 0, (n - 1) // 2, n // 2])
    energy = b.sum(b.unfold(squares, 1, n, 1), [-1])
    return channels_back(b, b.mul(images, b.pow(b.add(b.mul(energy, alpha), k), -beta)), x, data_format)


@rule("affine_channel", rows="x")
def affine_channel(b: Emitter, x: Value, scale: Value, bias: Value, *, data_format: str = "NCHW") -> Argument:
    shape = [-1] if data_format.endswith("C") else [-1, *[1] * (x.rank - 2)]
    return b.add(b.mul(x, b.reshape(scale, shape)), b.reshape(bias, shape))


@rule("layer_norm", rows="x")
def layer_norm(
    b: Emitter, x: Value, scale: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Argument:  # fmt: skip
    """The weights are vectors, however many axes they span."""
    is_flat = x.axis(begin_norm_axis) == x.rank - 1
    rows = x if is_flat else b.flatten(x, begin_norm_axis)
    sizes = (scale or bias or Value(None, x.shape[begin_norm_axis:])).shape
    width = b.size(rows, -1) if None in sizes else math.prod(sizes)  # type: ignore[arg-type]
    y = b.layer_norm(rows, [width], scale, bias, epsilon)
    return y if is_flat else b.reshape_as(y, x)


@rule("group_norm", rows="x")
def group_norm(
    b: Emitter, x: Value, scale: Value | None = None, bias: Value | None = None, *, groups: int, epsilon: float = 1e-5,
    data_format: str = "NCHW",
) -> Argument:  # fmt: skip
    y = b.group_norm(channels_first(b, x, data_format), groups, scale, bias, epsilon)
    return channels_back(b, y, x, data_format)


@rule("instance_norm", rows="x")
def instance_norm(
    b: Emitter, x: Value, scale: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-5
) -> Argument:
    return b.instance_norm(x, scale, bias, None, None, True, 0.0, epsilon)


@rule("dropout", rows="x", dropout_prob="p", dropout_implementation="mode", Seed="seed_tensor")
def dropout(
    b: Emitter, x: Value, seed_tensor: Value | None = None, p: float = 0.5, *, mode: str = "downgrade_in_infer",
    is_test: bool = True,
) -> Argument:  # fmt: skip
    """`downgrade_in_infer` scales by `1 - p` in inference and not in training: the usual dropout, times `1 - p`."""
    upscales = choose("dropout_implementation", mode, {"upscale_in_train": True, "downgrade_in_infer": False})
    y = b.dropout(x, p, b.is_training(is_test))
    return y if upscales else b.mul(y, 1 - p)


@rule("softmax_with_cross_entropy", "cross_entropy_with_softmax", outputs="Softmax Loss", rows="logits label")
def softmax_cross_entropy(
    b: Emitter, logits: Value, label: Value, *, soft_label: bool = False, use_softmax: bool = True,
    numeric_stable_mode: bool = True, ignore_index: int = -100, axis: int = -1,
) -> tuple[Argument, Argument]:  # fmt: skip
    """Without `use_softmax`, `logits` holds probabilities. The loss keeps the axis of the classes."""
    axis = logits.axis(axis)
    if use_softmax:
        chances, log_chances = b.softmax(logits, axis), b.log_softmax(logits, axis)
    else:
        chances, log_chances = logits, b.log(logits)
    if soft_label:
        return chances, b.neg(b.sum(b.mul(label, log_chances), [axis], True))
    classes = label if label.rank == logits.rank else b.unsqueeze(label, axis)
    is_ignored = b.eq(classes, ignore_index)
    chosen = b.gather(log_chances, axis, b.masked_fill(classes, is_ignored, 0))
    return chances, b.masked_fill(b.neg(chosen), is_ignored, 0.0)
