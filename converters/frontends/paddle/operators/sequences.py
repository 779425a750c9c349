"""Operators that know where each sequence of a LoD tensor ends."""

from converters.errors import ConversionError
from converters.frontends.paddle.rules import rule
from converters.frontends.paddle.values import Emitter, Scratch, Sequences, Value
from converters.graph.nodes import Argument
from converters.ops.arguments import choose
from converters.ops.ragged import POOLS


@rule("sequence_pool")
def sequence_pool(b: Emitter, x: Sequences, *, pooltype: str = "AVERAGE", pad_value: float = 0.0) -> Argument:
    choose("pooltype", pooltype, POOLS)
    return b.emit("ragged.pool", x, pooltype, pad_value)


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


@rule("sequence_expand sequence_expand_as")
def sequence_expand(b: Emitter, x: Value, y: Sequences, *, ref_level: int = -1) -> Sequences:
    """Repeats each row of `x` for every step of a sequence of `y`."""
    return Sequences(b.emit("ragged.repeat", x, y), lengths=y.lengths)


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
