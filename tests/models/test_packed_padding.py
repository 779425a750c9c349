"""Under `jit`, `pad_packed_sequence` keeps steps that PyTorch trims. A call that they would change is refused."""

import jax
import numpy as np
import pytest
from capturing import convert, expected, tensors
from flax import nnx
from parity import assert_close, normal, randomize

import converters
from converters import ConversionError

torch = pytest.importorskip("torch")
nn, functional, rnn = torch.nn, torch.nn.functional, torch.nn.utils.rnn
slow = pytest.mark.slow

LENGTHS = np.array([4, 6, 2])


class Encoder(nn.Module):
    """`head(self, y, lengths, x)` goes on from the unpacked sequences."""

    def __init__(self, head, **options):
        super().__init__()
        self.head, self.options = head, options
        self.rnn, self.linear, self.score = nn.GRU(5, 7, batch_first=True), nn.Linear(7, 5), nn.Linear(7, 1)
        self.norm, self.batch_norm, self.drop = nn.LayerNorm(7), nn.BatchNorm1d(7), nn.Dropout(0.5)
        self.forward_rnn = nn.LSTM(7, 4, batch_first=True)
        self.both_ways = nn.GRU(7, 4, batch_first=True, bidirectional=True)
        self.conv, self.attention = nn.Conv1d(7, 2, 3, padding=1), nn.MultiheadAttention(7, 1, batch_first=True)

    def unpacked(self, layer, x, lengths, **options):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(layer(packed)[0], batch_first=True, **options)[0]

    def forward(self, x, lengths):
        return self.head(self, self.unpacked(self.rnn, x, lengths, **self.options), lengths, x)


def is_real(y, lengths):
    return torch.arange(y.size(1))[None] < lengths[:, None]


def attend(self, y, hide):
    return torch.bmm(hide(self.score(y).squeeze(2)).softmax(1)[:, None], y)


def overwrite(self, y, step):
    y = self.linear(y)
    y[:, step] = 0
    y[..., :2] *= 2
    return y


def ctc(self, y, lengths, x):
    ones = torch.ones_like(lengths)
    return functional.ctc_loss(self.linear(y).log_softmax(2).transpose(0, 1), ones[:, None], lengths, ones)


HARMLESS = {
    "writes": lambda self, y, n, x: overwrite(self, y, 0),
    "scatter": lambda self, y, n, x: y.scatter(2, y.argmax(2, True), 1.0),
    "ctc": ctc,
    "each step": lambda self, y, n, x: self.linear(self.drop(self.norm(y))).log_softmax(-1),
    "flattened": lambda self, y, n, x: self.linear(y.reshape(-1, 7)).tanh().view(y.size(0), y.size(1), -1),
    "mean by the lengths": lambda self, y, n, x: y.sum(1) / n[:, None],
    "masked softmax": lambda self, y, n, x: attend(self, y, lambda s: s.masked_fill(~is_real(y, n), -torch.inf)),
    "added mask": lambda self, y, n, x: attend(self, y, lambda s: s + (1 - is_real(y, n).float()) * -1e4),
    "masked mean": lambda self, y, n, x: (self.linear(y) * is_real(y, n)[..., None]).sum(1) / n[:, None],
    "masked max": lambda self, y, n, x: y.masked_fill(~is_real(y, n)[..., None], -1e9).max(1)[0],
    "max after relu": lambda self, y, n, x: y.relu().amax(1),
    "last real step": lambda self, y, n, x: y[torch.arange(y.size(0)), n - 1],
    "gathered step": lambda self, y, n, x: y.gather(1, (n - 1).view(-1, 1, 1).expand(-1, 1, 7)),
    "step of one row": lambda self, y, n, x: y[1, n[1] - 1],
    "first step": lambda self, y, n, x: y[:, 0],
    "packed again": lambda self, y, n, x: torch.cat([self.unpacked(self.both_ways, self.drop(y), n), y], -1),
    "later forward rnn": lambda self, y, n, x: self.forward_rnn(y)[0],
    "convolution of zeros": lambda self, y, n, x: self.conv(y.mT).mT,
    "sliced input": lambda self, y, n, x: self.linear(y) + x[:, : y.size(1)],
    "halves": lambda self, y, n, x: functional.gelu(y[..., :3]) * y.chunk(2, -1)[1].cumsum(1),
    "masked attention": lambda self, y, n, x: self.attention(y, y, y, ~is_real(y, n), need_weights=False)[0],
}
HARMFUL = {
    "write to the last step": lambda self, y, n, x: overwrite(self, y, -1),
    "scatter over the steps": lambda self, y, n, x: y.scatter_add(1, torch.zeros_like(y).long(), y.cos()),
    "mean": lambda self, y, n, x: y.mean(1),
    "last step": lambda self, y, n, x: y[:, -1],
    "size": lambda self, y, n, x: y / y.size(1),
    "max": lambda self, y, n, x: y.max(1)[0],
    "softmax": lambda self, y, n, x: attend(self, y, lambda s: s),
    "flip": lambda self, y, n, x: y.flip(1),
    "roll": lambda self, y, n, x: y.roll(1, 1),
    "sum of biases": lambda self, y, n, x: self.linear(y).sum(1),
    "wrong mask": lambda self, y, n, x: (self.linear(y) * ~is_real(y, n)[..., None]).sum(1),
    "mean of rows": lambda self, y, n, x: self.linear(y.reshape(-1, 7)).mean(0),
    "row by number": lambda self, y, n, x: y.reshape(-1, 7)[n],
    "index from the end": lambda self, y, n, x: y[torch.arange(y.size(0)), -n],
    "final state": lambda self, y, n, x: self.forward_rnn(y)[1][0],
    "backward rnn": lambda self, y, n, x: self.both_ways(y)[0],
    "convolution": lambda self, y, n, x: self.conv(self.norm(y).mT),
    "pooling": lambda self, y, n, x: functional.adaptive_avg_pool1d(y.mT, 2),
    "attention": lambda self, y, n, x: self.attention(y, y, y)[0],
    "appended step": lambda self, y, n, x: torch.cat([y, y[:, :1]], 1),
    "second batch": lambda self, y, n, x: self.unpacked(self.both_ways, y, n).mean(1),
    "variance": lambda self, y, n, x: y.var(1),
}
QUICK = ("each step", "masked softmax", "mean", "last step")


def cases(heads):
    return [pytest.param(head, id=name, marks=[] if name in QUICK else slow) for name, head in heads.items()]


def jitted(model, *inputs):
    return nnx.jit(lambda model, *inputs: model(*inputs))(model, *inputs)


def assert_same_at_real_steps(source, model, x, lengths):
    (theirs,) = expected(source, x, lengths)
    assert_close(jitted(model, x, lengths)[tuple(map(slice, theirs.shape))], theirs, 1e-5)


def assert_refused(model, *inputs):
    with pytest.raises(ConversionError, match=r"pad_packed_sequence.*total_length="):
        nnx.eval_shape(lambda model, *inputs: model(*inputs), model, *inputs)


@pytest.mark.parametrize("head", cases(HARMLESS))
def test_code_that_ignores_the_padding_runs(rng, head):
    source, x = randomize(Encoder(head), rng).eval(), normal(rng, 3, 9, 5)
    assert_same_at_real_steps(source, convert(source, [x, LENGTHS], "traced"), x, LENGTHS)


@pytest.mark.parametrize("head", cases(HARMFUL))
def test_code_that_reads_the_padding_is_refused(rng, head):
    source, x = randomize(Encoder(head), rng).eval(), normal(rng, 3, 9, 5)
    assert_refused(convert(source, [x, LENGTHS], "traced"), x, LENGTHS)


class Scripted(nn.Module):
    def __init__(self, takes_mean: bool):
        super().__init__()
        self.rnn, self.takes_mean = nn.GRU(5, 7), takes_mean

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, _ = rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return y.mean(1) if self.takes_mean else y.tanh()


@slow
@pytest.mark.parametrize("form", ["scripted", "live"])
def test_every_form_and_few_steps(rng, form):
    x = normal(rng, 3, 9, 5)
    sources = [randomize(Scripted(takes_mean), rng).eval() for takes_mean in (False, True)]
    tagger, pooler = (convert(source, [x, LENGTHS], form) for source in sources)
    for steps in (2, 3, 9):
        inputs = x[:, :steps], np.minimum(LENGTHS, steps - 1)
        assert_same_at_real_steps(sources[0], tagger, *inputs)
        assert_refused(pooler, *inputs)
    assert_close(pooler(x, LENGTHS), *expected(sources[1], x, LENGTHS), 1e-5)  # without `jit`


def test_total_length_is_the_way_out(rng):
    source, x = randomize(Encoder(HARMFUL["mean"], total_length=9), rng).eval(), normal(rng, 3, 9, 5)
    assert_same_at_real_steps(source, convert(source, [x, LENGTHS], "traced"), x, LENGTHS)


@slow
def test_a_source_that_needs_a_sequence_of_full_length_runs(rng):
    source = randomize(Encoder(lambda self, y, n, x: (self.linear(y) + x).mean(1)), rng).eval()
    x = normal(rng, 3, 6, 5)
    assert_same_at_real_steps(source, convert(source, [x, LENGTHS], "traced"), x, LENGTHS)


@slow
def test_training_is_refused_if_only_batch_statistics_read_the_padding(rng):
    source = randomize(Encoder(lambda self, y, n, x: self.batch_norm(self.drop(y).mT).mT), rng).eval()
    x = normal(rng, 3, 9, 5)
    model = convert(source, [x, LENGTHS], "live")
    assert_same_at_real_steps(source, model, x, LENGTHS)
    model.train()
    assert_refused(model, x, LENGTHS)


@slow
def test_dropout_and_gradients_pass(rng):
    source, x = randomize(Encoder(HARMLESS["each step"]), rng).eval(), normal(rng, 3, 9, 5)
    model = convert(source, [x, LENGTHS], "live")
    assert converters.verify(source, *tensors([x, LENGTHS]), train=True)
    model.train()
    gradients = nnx.jit(nnx.grad(lambda model, lengths: model(x, lengths).sum()))(model, LENGTHS)
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))


@slow
def test_an_onnx_file_is_refused_too(rng, tmp_path):
    pytest.importorskip("onnx_ir")
    source, x = randomize(Encoder(HARMFUL["mean"]), rng).eval(), normal(rng, 3, 6, 5)
    with pytest.raises(ConversionError, match="total_length="):
        converters.export_onnx(convert(source, [x, LENGTHS], "traced"), tmp_path / "model.onnx", x, LENGTHS)
