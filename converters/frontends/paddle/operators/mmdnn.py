"""Paddle-Lite's operators for text matching, of which MMDNN is made."""

from converters.common.errors import ConversionError
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Sequences, Value
from converters.graph.dataflow import Dataflow
from converters.graph.nodes import Argument, Node
from converters.ops.arguments import choose


def _check_shape(slot: str, value: Value, *expected: int | None) -> None:
    """A size that is None, on either side, is not compared."""
    pairs = zip(value.shape, expected, strict=False)
    if value.rank != len(expected) or any(None not in pair and pair[0] != pair[1] for pair in pairs):
        wanted = ", ".join("any" if size is None else str(size) for size in expected)
        raise ConversionError(f"its {slot} must have shape [{wanted}], but has {list(value.shape)}")


def _origin(b: Emitter, x: Sequences, op: str) -> Node | None:
    """The node that gave `x` its lengths, if it is an `op`. Operators on single rows may have come since."""
    flow = Dataflow(b.graph((), ()))
    lengths = flow.producer(x.lengths, "ragged.lengths")
    return lengths and flow.producer(lengths.args[0], op)


@rule("io_copy io_copy_once", "", rows="x")
def copy_between_devices(b: Emitter, x: Value) -> Value:
    return x


@rule("search_seq_arithmetic", "")
def arithmetic(b: Emitter, x: Sequences, y: Sequences, *, op_type: int) -> Sequences:
    operation = choose("op_type", op_type, {1: "add", 2: "subtract", 3: "multiply"})
    return Sequences(b.emit("search.combine", x, y, operation), lengths=x.lengths)


@rule("search_fc search_seq_fc", "", rows="x", b="bias")
def dense(
    b: Emitter, x: Value, w: Value, bias: Value | None = None, *, out_size: int | None = None, has_bias: bool = True,
    fuse_relu: bool = False,
) -> Argument:  # fmt: skip
    """Paddle-Lite adds the bias if there is one, whatever `has_bias` says."""
    _check_shape("W", w, out_size, None)
    y = b.linear(x, w, bias)
    return b.relu(y) if fuse_relu else y


@rule("search_grnn", "")
def grnn(
    b: Emitter, x: Sequences, wi: Value, wh: Value, *, num_input: int | None = None, num_hidden: int | None = None
) -> Sequences:
    _check_shape("Wi", wi, 3, num_hidden, num_input)
    _check_shape("Wh", wh, 3, wi.shape[1], wi.shape[1])
    return Sequences(b.emit("search.grnn", x, wi, wh), lengths=x.lengths)


@rule("search_attention", "", b="bias")
def attention(b: Emitter, x: Sequences, w: Value, bias: Value, *, alpha0: float, alpha1: float) -> Sequences:
    return Sequences(b.emit("search.attention", x, w, bias, alpha0, alpha1), lengths=x.lengths)


@rule("search_group_padding", "", outputs="Out_emb_padding Out_new Out_padding")
def group_padding(b: Emitter, x: Sequences, *, pad_id: int) -> tuple[Sequences, Sequences, Sequences]:
    return (
        Sequences(b.emit("search.pad", x)),
        Sequences(b.emit("search.blank", x), lengths=x.lengths),
        Sequences(b.emit("search.mark_padding", x, pad_id)),
    )


@rule("search_aligned_mat_mul", "")
def aligned_matmul(
    b: Emitter, x: Sequences, y: Sequences, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0
) -> Sequences:
    if transpose_x:
        raise ConversionError("transpose_X is not supported")
    return Sequences(b.emit("search.scores" if transpose_y else "search.weigh", x, y, alpha))


@rule("search_attention_padding_mask", "")
def padding_mask(b: Emitter, x: Sequences, y: Sequences, *, pad_id: int, mask: float) -> Sequences:
    return Sequences(b.emit("search.mask", x, y, pad_id, mask), lengths=x.lengths)


@rule("search_seq_softmax", "")
def softmax(b: Emitter, x: Sequences) -> Sequences:
    scores = _origin(b, x, "search.scores")
    return Sequences(b.emit("search.softmax", x, scores and scores.args[1]), lengths=x.lengths)


@rule("search_seq_depadding", "")
def depadding(b: Emitter, pad: Sequences, src: Sequences) -> Sequences:
    return Sequences(b.emit("search.unpad", pad, src), lengths=src.lengths)


@rule("match_matrix_tensor", "")
def match(b: Emitter, x: Sequences, y: Sequences, w: Value, *, dim_t: int) -> Sequences:
    _check_shape("W", w, None, dim_t, None)
    return Sequences(b.emit("search.match", x, y, w))


@rule("var_conv_2d", "")
def convolution(
    b: Emitter, x: Sequences, w: Value, row: Sequences | None = None, column: Sequences | None = None, *,
    input_channel: int, output_channel: int, kernel_h: int, kernel_w: int, stride_h: int = 1, stride_w: int = 1,
) -> Sequences:  # fmt: skip
    """Paddle names the sequences that give the images' sizes. In Paddle-Lite, those come along with the images."""
    _check_shape("W", w, output_channel, input_channel * kernel_h * kernel_w)
    if min(stride_h, stride_w) < 1:
        raise ConversionError(f"its strides must be at least 1, but are {stride_h} and {stride_w}")
    sides = matched.args[:2] if (matched := _origin(b, x, "search.match")) else (row, column)
    if None in sides:
        raise ConversionError("its images are not those of `match_matrix_tensor`, so their sizes are unknown")
    return Sequences(b.emit("search.convolve", x, *sides, w, (kernel_h, kernel_w), (stride_h, stride_w)))


@rule("sequence_topk_avg_pooling", "")
def topk_average(
    b: Emitter, x: Sequences, row: Sequences, column: Sequences, *, channel_num: int, topks: list[int]
) -> Sequences:
    if not topks or min(topks) < 1 or topks[-1] != max(topks):
        raise ConversionError(f"its topks must be at least 1, with the largest last, but are {topks}")
    return Sequences(b.emit("search.topk_average", x, row, column, channel_num, tuple(topks)), lengths=row.lengths)
