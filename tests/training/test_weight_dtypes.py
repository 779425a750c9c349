"""Weights in half precision, in float64 and in complex numbers, and weights that the source does not train."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from capturing import convert, strictly
from flax import nnx
from parity import assert_close, normal, randomize, to_numpy

from converters import (
    ConversionError,
    ConversionWarning,
    export_weights,
    from_pretrained,
    generate,
    load_model,
    save_model,
    trainable,
    verify,
)
from fusedops.kernels.native import library

torch = pytest.importorskip("torch")
nn = torch.nn

import zoo  # noqa: E402


def dtypes(model, kind=nnx.Param):
    return {leaf.dtype.name for leaf in jax.tree.leaves(nnx.state(model, kind))}


class Casts(nn.Module):
    """It spells the dtype of its weights in each of the ways that a recording fixes."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.gain = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Parameter(torch.ones(7))
        self.register_buffer("shift", torch.ones(7))

    def forward(self, x):
        dtype = self.gain.dtype
        h = self.norm(self.fc(x))
        h = (h.float() * 1.1).to(dtype) + torch.full([7], 0.3, dtype=dtype)
        total = torch.zeros_like(self.shift, dtype=dtype) + torch.softmax(h, -1, dtype)
        return (total * self.gain.to(dtype)).type_as(self.shift) + self.shift


@pytest.mark.parametrize(
    ("form", "half"), [("live", torch.bfloat16), ("traced", torch.float16), ("frozen", torch.bfloat16)]
)
def test_half_precision_computes_and_trains_as_the_source_does_in_float32(rng, form, half):
    source, x = randomize(Casts(), rng).to(half).eval(), torch.tensor(normal(rng, 3, 5)).to(half)
    model, wide = convert(source, [x], form), copy.deepcopy(source).float()
    assert dtypes(model) == {"float32"}
    assert source.gain.dtype == half
    assert_close(model(x), wide(x.float()).detach().numpy(), 1e-6)
    if form == "frozen":
        return
    assert model.gain.origin.dtype == str(half).removeprefix("torch.")
    assert verify(source, x, model=model).ok
    optimizer = nnx.Optimizer(model, optax.sgd(1e-4), wrt=trainable)
    optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).sum())(model))
    wide(x.float()).square().sum().backward()
    torch.optim.SGD(wide.parameters(), 1e-4).step()
    weights = export_weights(model, "torch", dtype=jnp.float32)
    for name, weight in wide.named_parameters():
        assert_close(weights[name], weight.detach().numpy(), 1e-7)


def test_narrow_weights_are_kept_on_request_and_by_a_saved_model(rng, tmp_path):
    source, x = randomize(Casts(), rng).bfloat16().eval(), torch.tensor(normal(rng, 3, 5)).bfloat16()
    save_model(convert(source, [x], "traced", param_dtype=jnp.bfloat16), tmp_path)
    model = load_model(tmp_path)
    assert (dtypes(model), model(x).dtype) == ({"bfloat16"}, jnp.bfloat16)
    mixed = convert(source, [x], "traced", dtype=jnp.bfloat16)
    assert (dtypes(mixed), dtypes(mixed, nnx.BatchStat), mixed(x).dtype) == ({"float32"}, {"float32"}, jnp.bfloat16)
    widened = load_model(tmp_path, param_dtype=jnp.float32)
    assert_close(widened(x), source.float()(x.float()).detach().numpy(), 1e-6)


def test_a_float32_model_keeps_its_own_casts_to_half_precision(rng):
    source = randomize(zoo.Function(lambda self, x: self.fc(x).bfloat16().float(), fc=nn.Linear(5, 7)), rng)
    y = convert(source, [x := normal(rng, 3, 5)], "traced")(x)
    np.testing.assert_array_equal(y, y.astype(jnp.bfloat16))


@pytest.mark.slow
@pytest.mark.parametrize("is_live", [False, True])
def test_a_language_model_in_bfloat16(rng, tmp_path, is_live):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, eos_token_id=None)
    randomize(transformers.LlamaForCausalLM(config), rng).bfloat16().save_pretrained(tmp_path)
    source, ids = transformers.LlamaForCausalLM.from_pretrained(tmp_path), rng.integers(3, 37, (3, 5))
    model = load_model(source) if is_live else from_pretrained(tmp_path)
    assert dtypes(model) == {"float32"}
    assert {array.dtype.name for array in export_weights(model, "torch").values()} == {"bfloat16"}
    source.float()
    assert_close(model(ids).logits, source(torch.tensor(ids)).logits.detach().numpy())
    expected = source.generate(torch.tensor(ids), max_new_tokens=4, do_sample=False)
    np.testing.assert_array_equal(generate(model, ids, max_new_tokens=4), expected)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(4, dtype=torch.cfloat))
        self.phase = nn.Parameter(torch.randn((), dtype=torch.cfloat))
        self.smooth = nn.Conv1d(1, 1, 3, padding=1, dtype=torch.cfloat)
        self.mix, self.head = nn.Linear(4, 5, dtype=torch.cfloat), nn.Linear(5, 2)

    def forward(self, x):
        z = self.mix(self.smooth(torch.fft.rfft(x)[:, None])[:, 0] * self.filter) * self.phase
        return self.head(z.abs()), z


@pytest.mark.slow
@pytest.mark.parametrize(("form", "ours", "theirs"), [("live", "adam", "Adam"), ("traced", "sgd", "SGD")])
def test_complex_weights_take_the_sources_step(rng, tmp_path, form, ours, theirs):
    torch.manual_seed(0)
    source, x = Spectral(), normal(rng, 3, 6)
    save_model(convert(source, [x], form, dtype=jnp.float32), tmp_path)
    model = load_model(tmp_path)
    report = verify(source, x, model=model, train=True)
    assert report.ok
    assert report.gradients.keys() >= {"filter", "phase", "mix.weight", "mix.bias"}

    optimizer = nnx.Optimizer(model, getattr(optax, ours)(0.01), wrt=trainable)
    reference = getattr(torch.optim, theirs)(source.parameters(), 0.01)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(lambda m: m(x)[0].sum())(model)))
    for _ in range(3):
        step(model, optimizer)
        reference.zero_grad()
        source(torch.tensor(x))[0].sum().backward()
        reference.step()
    weights = export_weights(model, "torch")
    for name, expected in source.state_dict().items():
        np.testing.assert_allclose(weights[name], expected.numpy(), atol=1e-5, strict=True)


def test_verify_finds_a_conjugated_gradient(rng):
    source, x = zoo.Function(lambda self, x: x * self.w, w=nn.Parameter(torch.tensor([1 + 2j, 3j]))), normal(rng, 3, 2)

    def conjugating(model, x):
        y = model(x)
        return y.conj() + jax.lax.stop_gradient(y - y.conj())

    report = verify(source, x, model=convert(source, [x], "traced"), call=conjugating)
    assert report.first_divergence.startswith("gradient of")


def test_only_a_file_that_is_frozen_throughout_is_trainable(rng):
    source, x = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 5)).requires_grad_(False), normal(rng, 2, 4)
    with pytest.warns(ConversionWarning, match="nothing to train"):
        model = load_model(source, x)
    model[1] = nnx.Linear(6, 3, rngs=nnx.Rngs(0))
    assert list(nnx.state(model, trainable)) == ["1"]
    with strictly():
        assert list(nnx.state(convert(source, [x], "traced"), trainable)) == ["0", "1"]


def test_float64_weights_need_64_bits_or_a_dtype(rng, tmp_path):
    source, x = randomize(nn.Sequential(nn.Linear(4, 6)).double(), rng), rng.normal(size=(2, 4))
    expected = source(torch.tensor(x)).detach().numpy()
    with pytest.raises(ConversionError, match=r"weight `0.*jax_enable_x64.*dtype="):
        convert(source, [x], "traced")
    assert_close(convert(source, [x], "traced", dtype=jnp.float32)(x), expected)
    with jax.enable_x64():
        save_model(model := convert(source, [x], "traced"), tmp_path)
        assert_close(model(x), expected, 1e-14)
    with pytest.raises(ConversionError, match="jax_enable_x64"):
        load_model(tmp_path)


def test_narrow_weights_are_read_as_they_are_stored(torch, rng):
    source = torch.nn.Sequential(torch.nn.Embedding(2000, 64), torch.nn.Linear(64, 3000)).to(torch.bfloat16)
    ids = np.array([[3, 1999, 3]])
    graph, state = nnx.split(load_model(source, ids, param_dtype=jnp.bfloat16))
    forward = jax.jit(lambda state, ids: nnx.merge(graph, state)(ids))
    assert_close(forward(state, ids), to_numpy(source(torch.tensor(ids)).float()), 2e-2)
    assert np.isnan(forward(state, ids + 1).astype(np.float32))[0].any(-1).tolist() == [False, True, False]
    gradients = jax.grad(lambda state: forward(state, ids).astype(np.float32).sum())(state)
    assert np.flatnonzero(gradients["0"]["embedding"][...].any(-1)).tolist() == [3, 1999]
    if library.instruction_sets():
        assert forward.lower(state, ids).compile().memory_analysis().temp_size_in_bytes < 2000 * 64
