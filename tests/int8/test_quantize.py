"""Rounding against PyTorch's and against integer arithmetic, and whole quantised models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored
from capturing import assert_same, census, convert
from flax import nnx
from parity import assert_close, normal, randomize, to_numpy

from converters import ConversionError, export_weights, int8_weights, load_model, quantize, rounding_errors
from converters.cli import digits
from fusedops import Ragged
from fusedops.quant import fake_quantize, scale_of, to_int8

call = nnx.jit(lambda model, *inputs: model(*inputs))


@pytest.mark.parametrize(("unsigned", "least", "most"), [(False, -127, 127), (True, 0, 255)])
@pytest.mark.parametrize("axis", [None, 1])
def test_rounding_and_its_gradient_are_pytorch_s(torch, rng, axis, unsigned, least, most):
    x, cotangent = normal(rng, 5, 4, 30), normal(rng, 5, 4, 30)
    scale = np.broadcast_to(rng.uniform(0.5, 2, (1, 4, 1) if axis else ()), (1, 4, 1)).astype(np.float32)
    tensor, steps = torch.tensor(x, requires_grad=True), torch.tensor(1 / (scale.ravel() * most))
    expected = torch.fake_quantize_per_channel_affine(tensor, steps, torch.zeros(4, dtype=torch.int32), 1, least, most)
    expected.backward(torch.tensor(cotangent))
    scale = scale if axis else scale.flat[0]
    rounded, pull_back = jax.vjp(lambda x: fake_quantize(x, scale, unsigned=unsigned), x)
    assert_close([rounded, *pull_back(cotangent)], [to_numpy(expected), to_numpy(tensor.grad)])
    assert_close(to_int8(x, scale, unsigned=unsigned), np.round(to_numpy(expected) * scale * most), 0)


def test_a_zero_channel_stays_zero_and_can_learn(rng):
    x = normal(rng, 6, 3) * [1, 0, 1e-42]
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
        rounded, pull_back = jax.vjp(lambda x: fake_quantize(x, scale_of(x, 1)), jnp.asarray(x, dtype))
        assert rounded.dtype == dtype
        assert not rounded[:, 1:].any()
        assert (pull_back(jnp.ones_like(rounded))[0] == 1).all()
    with pytest.raises(ValueError, match=r"`scale` must be a number or have the axes of `x`, \(6, 3\)"):
        fake_quantize(x, np.ones(6))


@pytest.mark.parametrize("unsigned", [False, True])
@pytest.mark.parametrize("kind", ["Linear", "Conv2d", "ConvTranspose2d"])
def test_a_layer_equals_the_computation_in_integers(torch, rng, kind, unsigned):
    layer = randomize(getattr(torch.nn, kind)(*((7, 5) if kind == "Linear" else (3, 5, (3, 2), 2, 1))), rng)
    x, most = normal(rng, 2, 3, 6, 7), 255 if unsigned else 127
    x = abs(x) if unsigned else x
    model = quantize(convert(torch.nn.Sequential(layer), [x], "traced"), [x[:1], x[1:]])

    weight, axis = to_numpy(layer.weight), int(kind == "ConvTranspose2d")
    peaks = abs(weight).max(tuple(other for other in range(weight.ndim) if other != axis), keepdims=True)
    inputs, weights = (
        np.round(a * 1.0 / peak * n).astype(np.int64) for a, peak, n in [(x, abs(x).max(), most), (weight, peaks, 127)]
    )
    integers = {"weight": torch.tensor(weights), "bias": torch.zeros(5, dtype=torch.int64)}
    sums = torch.func.functional_call(layer.requires_grad_(False), integers, torch.tensor(inputs)).numpy()
    per_channel = (-1,) if kind == "Linear" else (-1, 1, 1)
    step = peaks.reshape(per_channel) / 127 * abs(x).max() / most
    assert_close(call(model, x), sums * step + to_numpy(layer.bias).reshape(per_channel))
    values, scales = int8_weights(model)["0.weight"]
    np.testing.assert_array_equal(values, weights.astype(np.int8), strict=True)
    assert_close(scales, 1 / peaks.ravel())


def test_batch_norm_is_folded_only_where_that_changes_nothing(torch, rng):
    def forward(self, x):
        seen, rows = self.seen(x), x.flatten(2)[..., :4]
        return (
            *(self.norms[0](self.conv(x)), self.norms[1](seen) + seen, self.norms[2](self.twice(x)) + self.twice(x)),
            *(self.flat[0](self.linear(rows[:, 0])), self.flat[1](self.across(rows)), self.norms[3](self.kept(x))),
        )

    nn, zoo = torch.nn, pytest.importorskip("zoo")
    layers = {name: nn.Conv2d(3, 4, 2, bias=name != "conv") for name in ("conv", "seen", "twice", "kept")}
    layers |= {"norms": nn.ModuleList(nn.BatchNorm2d(4) for _ in range(4)), "linear": nn.Linear(4, 3)}
    source = zoo.Function(
        forward, **layers, across=nn.Linear(4, 3), flat=nn.ModuleList(nn.BatchNorm1d(3) for _ in range(2))
    )
    model = convert(randomize(source, rng).eval(), [x := normal(rng, 9, 3, 5, 6)], "traced")
    rounded = quantize(model, [x], exclude="kept")
    assert [type(norm).__name__ == "Identity" for norm in (*rounded.norms, *rounded.flat)] == [1, 0, 0, 0, 1, 0]
    assert type(rounded.kept) is type(model.conv) is nnx.Conv
    assert census(model)["BatchNorm"] == 6
    source.load_state_dict(jax.tree.map(torch.from_numpy, export_weights(rounded, "torch")))
    assert_same(source, model, x)


@pytest.mark.parametrize("kind", ["PIR", "packed", "MMDNN"])
@pytest.mark.slow
def test_every_kind_of_model_rounds_a_little_and_has_gradients(kind):
    def flat(model):
        leaves = jax.tree.leaves(model(*inputs), is_leaf=lambda leaf: isinstance(leaf, Ragged))
        return jnp.concatenate([(y.values * y.mask[..., None] if isinstance(y, Ragged) else y).ravel() for y in leaves])

    path, inputs = stored.read(kind)
    rounded = quantize(model := load_model(path), [inputs])
    gradients, ours = nnx.jit(nnx.grad(lambda model: ((y := flat(model)) @ y, y), has_aux=True))(rounded)
    exact = nnx.jit(flat)(model)
    assert 1e-5 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < 0.05
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))
    assert all(abs(weight.values).max() > 60 for weight in int8_weights(rounded).values())


@pytest.mark.slow
def test_the_demo_s_model_trains_through_its_rounding():
    def accuracy(model):
        return (digits.predict(model, data["test_images"]).argmax(-1) == data["test_labels"]).mean()

    def ranges(model):
        return {
            path: layer.input_range[...] for path, layer in nnx.iter_modules(model) if hasattr(layer, "input_range")
        }

    data, model = digits.load_data(), digits.build_model()
    rounded = quantize(model, (batch for batch in np.split(data["train_images"][:128], 2)))
    before, kernel = jax.tree.map(np.array, (ranges(rounded), rounded.lstm.cells[0].kernel_hh[...]))
    assert len(before) == 7
    list(digits.fine_tune(rounded, data["train_images"], data["train_labels"], 30, rate=3e-4))
    assert accuracy(rounded) >= accuracy(model) - 0.01
    assert_close(ranges(rounded), before, 0)
    assert (rounded.lstm.cells[0].kernel_hh[...] != kernel).mean() > 0.99


def test_the_report_puts_a_spoilt_layer_first():
    model, images = digits.build_model(), digits.load_data()["train_images"][:64]
    model.conv.kernel[0, 0] *= 300  # one large tap takes the precision of all others
    images = images * (np.arange(8) == 7)[:, None]  # and, at the last row, sees only zeros
    errors = rounding_errors(quantize(model, [images], exclude=["attention", "norm"]), [images])
    assert next(iter(errors)) == "conv"
    assert errors.keys() == {"conv", "lstm", "fc"}
    assert list(errors.values()) == sorted(errors.values(), reverse=True)
    assert f"conv   {errors['conv']:.2%}" in str(errors)


def test_bad_batches_and_paths_are_named():
    model, images = digits.build_model(), digits.load_data()["train_images"][:64]
    for batches, error, cause in [
        ([], ValueError, "is empty"),
        (images, TypeError, r"pass `\[batch\]`"),
        ([images * np.nan], ValueError, "'conv' inputs that are not finite"),
    ]:
        with pytest.raises(error, match=cause):
            quantize(model, batches)
    with pytest.raises(ConversionError, match=r"'lstn', which is not a layer.*'lstm'"):
        quantize(model, [images], exclude="lstn")
    with pytest.raises(ValueError, match="no layer that rounds"):
        int8_weights(model)


def test_a_channel_that_has_decayed_to_almost_zero_rounds_to_zero():
    weight = np.float32([[1e-37, 1e-40, 0]])
    assert not np.asarray(jax.jit(lambda x: fake_quantize(x, scale_of(x, 0)))(weight)).any()
