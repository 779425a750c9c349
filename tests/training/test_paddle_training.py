"""Paddle's habits of training, from live layers and from PIR files."""

import copy
import re

import jax
import numpy as np
import pytest
from capturing import strictly
from flax import nnx
from parity import normal, randomize

from converters import ConversionWarning, load_model, trainable, verify

paddle = pytest.importorskip("paddle")
nn, F = paddle.nn, paddle.nn.functional


class Habit(nn.Layer):
    def __init__(self, code, **members):
        super().__init__()
        self.code, self.first, self.last = code, nn.Linear(6, 8), nn.Linear(8, 3)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.last(self.code(self, self.first(x)))


def detached(self, h):
    return h + h.detach() + (paddle.round(h) - h).detach()


def stopped(self, h):
    k = paddle.tanh(h)
    k.stop_gradient = True
    return h * k


def without_gradients(self, h):
    with paddle.no_grad():
        target = paddle.sin(self.teacher(h))
    return h * target


def in_training(self, h):
    h = self.channels(self.dropout(self.norm(F.dropout(h, 0.5, training=False))))
    if self.training:
        h = h / 0.8 * paddle.floor(0.8 + paddle.rand([paddle.shape(h)[0], 1, 1, 1]))
        h = h + 0.3 * self.aux(h)
    return h


def masked_by_numpy(self, h):
    if self.training:
        h = h * paddle.to_tensor((np.random.rand(8) < 0.5).astype("float32"))
    return F.dropout(h, 0.1, training=self.training)


def counting(self, h):
    self.steps += 1
    return h


def build(code, rng):
    members = {"teacher": nn.Linear(8, 8)} if code is without_gradients else {}
    if code is in_training:
        members = {"norm": nn.BatchNorm2D(4), "dropout": nn.Dropout(0.2), "channels": nn.Dropout2D(0.3)}
        members["aux"] = nn.Linear(8, 8)
    return randomize(Habit(code, **members), rng), normal(rng, 2, 4, 5, 6)


def saved(source, folder):
    source.eval()
    paddle.jit.save(source, str(folder / "model"), input_spec=[paddle.static.InputSpec([None, 4, 5, 6])])
    return folder / "model"


@pytest.mark.parametrize("route", ["live", "file"])
@pytest.mark.parametrize("code", [detached, stopped, without_gradients])
def test_gradients_stop_where_paddles_do(rng, tmp_path, code, route):
    source, x = build(code, rng)
    with strictly():
        model = load_model(source, x) if route == "live" else load_model(saved(copy.deepcopy(source), tmp_path))
    report = verify(source, x, model=model, train=True)
    assert report.ok, report
    assert "input 0" in report.gradients


@pytest.mark.slow
def test_an_export_that_marks_everything_still_trains(rng, tmp_path):
    source, x = build(in_training, rng)
    for weight in source.parameters():
        weight.stop_gradient = True
    with paddle.no_grad(), strictly():
        model = load_model(saved(source, tmp_path))
    gradients = nnx.grad(lambda model: model(x).sum(), argnums=nnx.DiffState(0, trainable))(model)
    assert all(gradient.any() for gradient in jax.tree.leaves(gradients))
    assert "does not record code under `if self.training`" in str(model)


def test_a_live_layer_has_its_training_branch(rng):
    source, x = build(in_training, rng)
    source.dropout.eval()
    with strictly():
        model = load_model(source, x)
    assert (source.training, source.dropout.training) == (True, False)
    assert verify(source, x, model=model).ok
    report = verify(source, normal(rng, 3, 4, 5, 6), model=model, train=True)
    assert report.ok, report
    assert [site.converted for site in report.random_sites] == ["dropout 0.2", "uniform", "uniform"]
    assert {"norm._mean", "aux.weight"} <= {*report.buffers, *report.gradients}


@pytest.mark.parametrize(("code", "text"), [(masked_by_numpy, "NumPy or `random`"), (counting, "attribute `steps`")])
def test_what_cannot_be_carried_is_named(rng, code, text):
    source, x = Habit(code, steps=0), normal(rng, 2, 6)
    with pytest.warns(ConversionWarning, match=text):
        load_model(source, x)
    assert source.steps == 0


def test_what_paddles_export_drops_is_named(rng):
    def averaging(self, h):
        if self.training:
            paddle.assign(self.average + h.detach().mean(0), self.average)
        return self.normed(h - self.average)

    source = Habit(averaging, normed=nn.utils.spectral_norm(nn.Linear(8, 8)))
    source.register_buffer("average", paddle.zeros([8]))
    with pytest.warns(ConversionWarning) as caught:
        load_model(source, normal(rng, 2, 6))
    messages = " ".join(str(warning.message) for warning in caught)
    assert "`normed`: a hook computes its weight" in messages
    assert re.search(r"`average`[^:]*: the source writes to this buffer", messages)


def test_frozen_weights_are_marked(rng, tmp_path):
    source, x = build(detached, rng)
    source.first.weight.stop_gradient = True
    for load in (lambda: load_model(source, x), lambda: load_model(saved(source, tmp_path))):
        with pytest.warns(ConversionWarning, match="frozen in the source"):
            assert len(nnx.to_flat_state(nnx.state(load(), trainable))) == 3


def test_a_learning_rate_of_zero_freezes_and_another_is_named(rng):
    rates = {"weight_attr": paddle.ParamAttr(learning_rate=0.0), "bias_attr": paddle.ParamAttr(learning_rate=0.25)}
    source = nn.Sequential(nn.Linear(6, 8, **rates))
    with pytest.warns(ConversionWarning) as caught:
        model = load_model(source, normal(rng, 2, 6))
    assert any(re.match(r"`0.bias`.*optax.scale\(0.25\)", str(warning.message)) for warning in caught)
    assert [path for path, _ in nnx.to_flat_state(nnx.state(model, trainable))] == [("0", "bias")]

    source[0].bias.trainable = False
    with pytest.warns(ConversionWarning, match="nothing to train"):
        assert not nnx.state(load_model(source, normal(rng, 2, 6)), trainable)


def test_half_precision_is_widened_with_its_casts(rng):
    source = randomize(Habit(lambda self, h: (h.astype("float32") * 1.1).astype(h.dtype)), rng)
    source.to(dtype="bfloat16")
    model = load_model(source, x := paddle.to_tensor(normal(rng, 2, 6)).astype("bfloat16"))
    assert (model.first.kernel.dtype, model.first.kernel.origin.dtype) == (np.float32, "bfloat16")
    source.to(dtype="float32")
    np.testing.assert_allclose(model(x), source(x.astype("float32")).numpy(), atol=1e-6)


def test_a_complex_weight_gets_paddles_gradient(rng):
    source = randomize(Habit(lambda self, h: paddle.abs(paddle.complex(h, h * h) * self.factor + 1)), rng)
    factor = paddle.to_tensor(normal(rng, 8) + 1j * normal(rng, 8), "complex64")
    source.factor = paddle.base.framework.EagerParamBase.from_tensor(factor)
    report = verify(source, normal(rng, 2, 6), train=True)
    assert report.ok
    assert "factor" in report.gradients
