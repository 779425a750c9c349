"""Live layers, against the installed Paddle: outputs, gradients and statistics, in both modes."""

import jax
import numpy as np
import pytest
from capturing import strictly
from flax import nnx
from paddle_checks import assert_matches, run
from parity import normal, randomize

from converters import ConversionError, ConversionWarning, export_weights, load_model
from converters.model.display.tree import attention_calls
from fusedops import GRU, BatchNorm, MultiHeadAttention, StaticBatchNorm

paddle = pytest.importorskip("paddle")
nn, F = paddle.nn, paddle.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:paddle")


class Reader(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1D(3, 6, 3, padding=1), nn.BatchNorm1D(6, momentum=0.7)
        self.gru, self.head = nn.GRU(6, 4, direction="bidirect"), nn.Linear(8, 5)

    def forward(self, x, lengths):
        steps, state = self.gru(F.hardswish(self.norm(self.conv(x))).transpose([0, 2, 1]), sequence_length=lengths)
        return {"logits": self.head(steps), "state": state}


class Packed(nn.Layer):
    """Attention as PaddleOCR spells it."""

    def __init__(self):
        super().__init__()
        self.qkv, self.proj, self.norm = nn.Linear(6, 18), nn.Linear(6, 6), nn.LayerNorm(6)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).reshape([0, -1, 3, 2, 3]).transpose([2, 0, 3, 1, 4]).unbind()
        weights = F.softmax((q * 3**-0.5).matmul(k.transpose([0, 1, 3, 2])))
        return self.proj(weights.matmul(v).transpose([0, 2, 1, 3]).reshape([0, -1, 6]))


def assert_trains_alike(layer, model, *inputs):
    layer.train()
    model.train()
    expected = jax.tree.leaves(layer(*map(paddle.to_tensor, inputs)))
    cotangents = [normal(np.random.default_rng(1), *y.shape) / 4 for y in expected]
    sum((y * paddle.to_tensor(c)).sum() for y, c in zip(expected, cotangents, strict=True)).backward()

    def loss(model):
        outputs = jax.tree.leaves(model(*inputs))
        return sum((y * c).sum() for y, c in zip(outputs, cotangents, strict=True)), outputs

    gradients, outputs = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    assert_matches(outputs, [y.numpy() for y in expected])
    nnx.update(model, gradients)
    actual = export_weights(model, "paddle")  # the gradients and the moved statistics, as Paddle lays them out
    wanted = {name: (t if t.stop_gradient else t.grad).numpy() for name, t in layer.state_dict().items()}
    assert actual.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_allclose(actual[name], array, 1e-5, 1e-5, err_msg=name, strict=True)


def test_convolution_batch_norm_and_recurrence(rng):
    layer, inputs = randomize(Reader(), rng), (normal(rng, 3, 3, 7), np.array([7, 2, 5]))
    model = load_model(layer, *(x[:2] for x in inputs))
    assert layer.training
    assert [type(child) for child in model] == [nnx.Conv, BatchNorm, GRU, nnx.Linear]
    assert model.conv.bias is not None
    assert_trains_alike(layer, model, *inputs)


def test_a_frozen_batch_norm_stays_frozen(rng):
    layer = randomize(nn.Sequential(nn.BatchNorm1D(3, use_global_stats=True), nn.BatchNorm1D(3)), rng)
    model = load_model(layer, x := normal(rng, 5, 3))
    assert [type(child) for child in model] == [StaticBatchNorm, BatchNorm]
    assert_trains_alike(layer, model, x)


def test_packed_attention(rng):
    layer, x = randomize(Packed(), rng), normal(rng, 4, 5, 6)
    model = load_model(layer, x[:1])
    assert sum(type(child) is nnx.Linear for child in model) == 2
    assert "uses the fused kernel" in attention_calls(model)[1]
    assert_trains_alike(layer, model, x)


def test_a_decoder_layer_with_masks(rng):
    layer = randomize(nn.TransformerDecoderLayer(6, 2, 7, dropout=0.0, normalize_before=True), rng)
    causal, keep = np.triu(np.full((4, 4), -np.inf, np.float32), 1), rng.random((3, 1, 1, 5)) < 0.6
    keep[..., 0] = True
    inputs = normal(rng, 3, 4, 6), normal(rng, 3, 5, 6), causal, keep
    model = load_model(layer, *inputs)
    assert type(model.self_attn) is type(model.cross_attn) is MultiHeadAttention
    assert_trains_alike(layer, model, *inputs)


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_dropout(mode):
    layer, x = nn.Dropout(0.25, mode=mode), np.ones((40, 50), np.float32)
    model = load_model(layer, x)
    model.train()
    ours, theirs = np.asarray(nnx.jit(lambda model: model(x))(model)), layer(paddle.to_tensor(x)).numpy()
    np.testing.assert_allclose(np.unique(ours), np.unique(theirs), rtol=1e-6)
    assert abs((ours == 0).mean() - 0.25) < 0.04
    model.eval()
    layer.eval()
    assert_matches(run(model, x), [layer(paddle.to_tensor(x)).numpy()])


def test_random_slopes_in_training():
    model = load_model(nn.RReLU(0.2, 0.6), x := -np.ones((40, 50), np.float32))
    model.train()
    slopes = -nnx.jit(lambda model: model(x))(model)
    np.testing.assert_allclose(np.quantile(slopes, [0, 0.5, 1]), [0.2, 0.4, 0.6], atol=0.02)


class Scaled(nn.Layer):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 4)

    def forward(self, x, factor):
        return self.head(x.reshape([x.shape[0], -1])) * factor


def test_a_static_layer_with_a_python_argument(rng):
    layer, x = randomize(Scaled(), rng), normal(rng, 5, 2, 3)
    expected = layer(paddle.to_tensor(x), 3.0).numpy()
    model = load_model(paddle.jit.to_static(layer, full_graph=True), x[:1], example_kwargs={"factor": 3.0})
    assert_matches(jax.jit(lambda x: model(x, factor=3.0))(x), [expected])
    with pytest.raises(ConversionError, match=r"captured with 3\.0 in `factor`"):
        model(x, 2.0)


def test_a_layer_with_a_loop_trains_alike(rng):
    class Looping(nn.Layer):
        def __init__(self):
            super().__init__()
            self.rnn, self.norm = nn.RNN(nn.GRUCell(3, 4)), nn.BatchNorm1D(4, data_format="NLC")

        def forward(self, x):
            return self.norm(self.rnn(x)[0])

    layer = Looping()
    with strictly():
        model = load_model(layer, paddle.static.InputSpec([None, None, 3]))
    assert_trains_alike(layer, model, normal(rng, 2, 6, 3))


def test_a_failed_export_leaves_nothing_for_the_next_one_to_read(rng):
    from paddle.jit.dy2static.parameter_recorder import _global_inplace_map, _global_parameter_recorder

    class FailsInTraining(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 4)

        def forward(self, x):
            y = self.linear(x)
            y[:, 0] = 1.0
            if self.training:
                raise ValueError("labels are missing")
            return y

    def tables():
        return list(_global_parameter_recorder.tensor2value), list(_global_inplace_map.params_dict)

    layer, x, before = randomize(FailsInTraining(), rng), normal(rng, 2, 3), tables()
    layer.eval()
    with pytest.warns(ConversionWarning, match="Paddle cannot export it"):
        model = load_model(layer, x)
    assert tables() == before
    assert_matches(model(x), [layer(paddle.to_tensor(x)).numpy()])


def test_the_arguments_of_a_loop_are_copies_while_paddle_exports():
    """Whether a view does harm depends on the state of the heap, so this looks for the views themselves."""
    are_views = []

    @paddle.jit.not_to_static
    def look(value):
        body = value.get_defining_op().get_parent_block()
        are_views.extend(first is second for first, second in zip(body.args(), body.args(), strict=True))

    class Looping(nn.Layer):
        def forward(self, x):
            for _ in range(paddle.shape(x)[0]):
                x = paddle.tanh(x)
                look(x)
            return x

    load_model(Looping(), paddle.static.InputSpec([None, 3]))
    assert are_views
    assert not any(are_views)


def test_example_inputs_are_needed():
    with pytest.raises(ConversionError, match=r"needs example inputs.*'lengths'"):
        load_model(Reader(), np.ones((1, 3, 4), np.float32))
