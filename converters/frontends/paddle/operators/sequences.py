"""Operators that know where each sequence of a LoD tensor ends."""

from collections.abc import Sequence

from converters.common.errors import ConversionError
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Scratch, Sequences, Value
from converters.graph.nodes import Argument
from converters.ops.arguments import choose
from converters.ops.ragged import POOLS


@rule("sequence_pool")
def sequence_pool(b: Emitter, x: Sequences, *, pooltype: str = "AVERAGE", pad_value: float = 0.0) -> Argument:
    choose("pooltype", pooltype, POOLS)
    return b.emit("ragged.pool", x, pooltype, pad_value)


@rule("fusion_seqpool_concat")
def pool_and_concatenate(b: Emitter, x: list[Sequences], *, pooltype: str = "SUM", axis: int = 1) -> Argument:
    return b.cat([sequence_pool(b, each, pooltype=pooltype) for each in x], axis)


@rule("sequence_reverse")
def sequence_reverse(b: Emitter, x: Sequences) -> Sequences:
    return Sequences(b.emit("ragged.reverse", x), lengths=x.lengths)


@rule("sequence_softmax")
def sequence_softmax(b: Emitter, x: Sequences) -> Sequences:
    return Sequences(b.emit("ragged.softmax", x), lengths=x.lengths)


@rule("sequence_concat")
def sequence_concat(b: Emitter, x: list[Sequences]) -> Sequences:
    return Sequences(b.emit("ragged.end_to_end", x))


@rule("sequence_slice")
def sequence_slice(b: Emitter, x: Sequences, offset: Value, length: Value) -> Sequences:
    return Sequences(b.emit("ragged.slice", x, offset, length))


@rule("sequence_reshape")
def sequence_reshape(b: Emitter, x: Sequences, *, new_dim: int) -> Sequences:
    return Sequences(b.emit("ragged.reshape", x, new_dim))


@rule("sequence_enumerate")
def sequence_enumerate(b: Emitter, x: Sequences, *, win_size: int, pad_value: int = 0) -> Sequences:
    return Sequences(b.emit("ragged.windows", x, 0, win_size, pad_value), lengths=x.lengths)


@rule("sequence_conv")
def sequence_conv(
    b: Emitter, x: Sequences, padding_data: Value | None, filter: Value, *, context_length: int, context_start: int = 0,
    context_stride: int = 1, padding_trainable: bool = False,
) -> Value:  # fmt: skip
    if padding_trainable or context_stride != 1:
        raise ConversionError("trainable padding and strides are not supported")
    windows = b.emit("ragged.windows", x, context_start, context_length)
    return Value(b.matmul(b.emit("ragged.rows", windows), filter), lengths=x.lengths)


@rule("fusion_seqconv_eltadd_relu")
def sequence_conv_with_relu(
    b: Emitter, x: Sequences, filter: Value, bias: Value, *, context_length: int, context_start: int = 0,
    context_stride: int = 1,
) -> Value:  # fmt: skip
    rows = sequence_conv(
        b, x, None, filter, context_length=context_length, context_start=context_start, context_stride=context_stride
    )
    return Value(b.relu(b.add(rows, bias)), lengths=x.lengths)


@rule("row_conv")
def lookahead_convolution(b: Emitter, x: Value | Sequences, filter: Value) -> Argument:
    """Each channel is a weighted sum of its own present and next steps."""
    sequences = x if x.lengths else b.emit("ragged.unpad", x, None)
    windows = b.emit("ragged.rows", b.emit("ragged.windows", sequences, 0, filter.shape[0]))
    rows = b.sum(b.mul(b.unflatten(windows, 1, list(filter.shape)), filter), [1])
    return Value(rows, lengths=x.lengths) if x.lengths else b.reshape_as(rows, x)


@rule("sequence_expand_as")
def sequence_expand_as(b: Emitter, x: Value | Sequences, y: Sequences) -> Sequences:
    """Repeats each row of `x` for every step of a sequence of `y`."""
    rows = b.emit("ragged.real_rows", x) if x.lengths else x
    return Sequences(b.emit("ragged.repeat", rows, y), lengths=y.lengths)


@rule("sequence_expand")
def sequence_expand(b: Emitter, x: Value | Sequences, y: Sequences, *, ref_level: int = -1) -> Sequences:
    """Of a LoD tensor it repeats whole sequences, and each copy is a sequence of the result."""
    if x.lengths is None:
        return sequence_expand_as(b, x, y)
    return Sequences(b.emit("ragged.repeat_sequences", x, y.lengths))


@rule("lod_reset")
def lod_reset(
    b: Emitter, x: Value | Sequences, y: Value | Sequences | None = None, *, target_lod: Sequence[int] = (),
    append: bool = False,
) -> Sequences:  # fmt: skip
    """The new offsets are those of `y` if it is a LoD tensor, or else its elements, or else `target_lod`."""
    if y is not None and y.lengths is not None:
        return Sequences(b.emit("ragged.reset", x, y), lengths=y.lengths)
    if append and x.lengths is not None:
        raise ConversionError("it nests sequences, and only one LoD level is supported")
    return Sequences(b.emit("ragged.reset", x, y or b.tensor(list(target_lod), "int32")))


@rule("sequence_erase", "")
def sequence_erase(b: Emitter, x: Sequences, *, tokens: list[int]) -> Sequences:
    return Sequences(b.emit("ragged.erase", x, tokens))


@rule("ctc_align", outputs="Output OutputLength")
def ctc_align(
    b: Emitter, x: Value | Sequences, input_length: Value | None = None, *, blank: int = 0, merge_repeated: bool = True,
    padding_value: int = 0,
) -> tuple[Argument, Argument]:  # fmt: skip
    """Greedy CTC decoding of the best id at each step, which come as a LoD tensor, or padded and with their lengths."""
    ids = x if input_length is None else b.emit("ragged.unpad", x, input_length)
    labels = b.emit("ragged.erase", ids, [blank], merge_repeated)
    lengths = b.unsqueeze(b.emit("ragged.lengths", labels), 1)
    if input_length is None:
        return Sequences(labels), lengths
    return b.emit("ragged.pad", labels, padding_value, None), lengths


@rule("sequence_pad", outputs="Out Length")
def sequence_pad(b: Emitter, x: Sequences, pad_value: Value, *, padded_length: int = -1) -> tuple[Argument, Argument]:
    return b.emit("ragged.pad", x, pad_value, None if padded_length == -1 else padded_length), x.lengths


@rule("sequence_unpad")
def sequence_unpad(b: Emitter, x: Value, length: Value) -> Sequences:
    return Sequences(b.emit("ragged.unpad", b.unsqueeze(x, -1) if x.rank == 2 else x, length))


@rule("im2sequence")
def image_to_sequence(
    b: Emitter, x: Value, *, kernels: list[int], strides: list[int], paddings: list[int], out_stride: Scratch = None
) -> Sequences:
    top, left, bottom, right = paddings
    patches = b.im2col(b.pad(x, [left, right, top, bottom]), kernels, 1, 0, strides)
    return Sequences(b.emit("ragged.unpad", b.transpose(patches, 1, 2), None))


@rule("crf_decoding", outputs="ViterbiPath")
def crf_decoding(
    b: Emitter, emission: Value | Sequences, transition: Value, label: Value | None = None, length: Value | None = None
) -> Argument:
    if label is not None:
        raise ConversionError("comparing the tags with labels is not supported")
    if length is None:
        return Sequences(b.emit("ragged.viterbi", emission, transition), lengths=emission.lengths)
    tags = b.emit("ragged.viterbi", b.emit("ragged.unpad", emission, length), transition)
    return b.squeeze(b.emit("ragged.pad", tags, 0, b.size(emission, 1)), -1)
