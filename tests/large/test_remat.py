"""`remat=True` keeps fewer activations and changes no number."""

import copy

import jax
import jax.numpy as jnp
import pytest
import stored
from capturing import assert_learns_alike, convert, strictly
from flax import nnx
from parity import assert_close, normal, randomize

from converters import ConversionWarning, add_lora, export_weights, load_model, quantize, save_model, verify
from converters.model.interface import blocks_of


def loss_of(model, *inputs):
    return sum(jnp.sin(y).mean() for y in jax.tree.leaves(model(*inputs)))


def two_steps(model, *inputs):
    """Each step's loss and gradients, and then the statistics."""
    model.train()
    step = nnx.jit(nnx.value_and_grad(loss_of))
    return [step(model, *inputs) for _ in range(2)], nnx.state(model, nnx.BatchStat)


def traced_gradient(model, *inputs):
    """How many blocks are recomputed, and how many bytes the forward pass keeps for the backward pass."""
    model.train()
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def forward(params):
        return loss_of(nnx.merge(graphdef, params, rest, copy=True), *inputs)

    count = str(jax.make_jaxpr(forward)(params)).count("prevent_cse=")
    kept = jax.eval_shape(lambda params: jax.vjp(forward, params)[1], params)
    return count, sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))


def residual_net(torch, dropout=0.0, depth=3):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.norm = nn.Conv1d(4, 10, 3, padding=1), nn.BatchNorm1d(10, momentum=0.3)
            self.drop, self.down = nn.Dropout(dropout), nn.Conv1d(10, 4, 1)

        def forward(self, x):
            y = self.down(self.drop(self.norm(self.up(x)).tanh()))
            y += x
            return y

    return nn.Sequential(nn.Conv1d(3, 4, 1), nn.Sequential(*(Block() for _ in range(depth))), nn.Conv1d(4, 2, 1))


@pytest.mark.parametrize("form", ["traced", "frozen", pytest.param("exported", marks=pytest.mark.slow)])
def test_each_form_keeps_less(torch, rng, form):
    source, x = randomize(residual_net(torch), rng).eval(), normal(rng, 6, 3, 70)
    with strictly():
        count, kept = traced_gradient(convert(source, [x], form, remat=True), x)
    assert count == 3
    assert kept < traced_gradient(convert(source, [x], form), x)[1] / 2


@pytest.mark.slow
def test_the_compiled_step_needs_less_memory(torch, rng):
    """XLA's CPU compiler undoes a plain `jax.checkpoint`."""
    block = torch.nn.Sequential(torch.nn.Linear(16, 200), torch.nn.Tanh(), torch.nn.Linear(200, 16))
    source, x = torch.nn.Sequential(*(copy.deepcopy(block) for _ in range(8))), normal(rng, 500, 16)

    def temporary_bytes(remat):
        lowered = jax.jit(jax.grad(loss_of)).lower(convert(source, [x], "traced", remat=remat), x)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(remat=True) < temporary_bytes(remat=False) / 2


@pytest.mark.slow
def test_it_trains_as_the_source_does(torch, rng):
    source, x = randomize(residual_net(torch, depth=2), rng).train(), normal(rng, 6, 3, 7)
    model = convert(source, [x], "scripted", remat=True)
    model.train()
    source, model = assert_learns_alike(source, model, x)
    exported = export_weights(model, "torch")
    for name, expected in source.state_dict().items():
        if "running" in name:
            assert_close(exported[name], expected.numpy())


def test_both_passes_see_the_same_dropout(torch, rng):
    source, x = randomize(residual_net(torch, dropout=0.5, depth=2), rng), normal(rng, 6, 3, 7)
    expected = two_steps(convert(source, [x], "scripted"), x)
    assert_close(two_steps(convert(source, [x], "scripted", remat=True), x), expected)
    assert expected[0][0][0] != expected[0][1][0]


@pytest.mark.slow
def test_noise_that_a_block_draws_itself(torch, rng):
    class Noisy(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()
            return y * torch.rand_like(y) if self.training else y

    source, x = torch.nn.Sequential(Noisy(4, 4), Noisy(4, 4)), normal(rng, 3, 4)
    model = convert(source, [x], "live", remat=True)
    assert_close(two_steps(model, x)[0], two_steps(convert(source, [x], "live"), x)[0])
    assert traced_gradient(model, x)[0] == 2


def test_a_block_may_write_to_its_input_and_be_an_output(torch, rng):
    class Writes(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, x, total):
            y = self.linear(x).tanh()
            total.add_(y)
            return y

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block1, self.block2 = Writes(), Writes()

        def forward(self, x):
            total = x * 2
            return self.block2(self.block1(x, total), total), total

    source, x = Net(), normal(rng, 3, 4)
    with strictly():
        assert_learns_alike(source, convert(source, [x], "scripted", remat=True), x, steps=1)
        model = convert(source, [x], "scripted", remat=True, outputs=["block1.linear", "block2"])
        assert_close(nnx.jit(lambda model: model(x))(model)[0], source.block1.linear(torch.tensor(x)).detach().numpy())


def test_a_block_that_is_no_pure_function_runs_as_usual(torch, rng):
    class Clips(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(4))

        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(-0.3, 0.3)
            return x * self.weight

    source, x = torch.nn.Sequential(Clips(), Clips()), normal(rng, 3, 4)
    model = convert(source, [x], "scripted", remat=True)
    with pytest.warns(ConversionWarning, match="leaves out a block"):
        y = nnx.jit(lambda model: model(x))(model)
    assert_close(y, source(torch.tensor(x)).detach().numpy())


def test_stages_and_reused_layers(torch, rng):
    class Reuses(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = residual_net(torch)[1][0]

        def forward(self, x):
            return self.layer(self.layer(x))

    x = normal(rng, 2, 4, 5)
    stages = torch.nn.Sequential(residual_net(torch, depth=2)[1], residual_net(torch, depth=1)[1]).eval()
    assert blocks_of(convert(stages, [x], "traced", remat=True)) == ((("0", "0"),), (("0", "1"),), (("1",),))
    assert traced_gradient(convert(Reuses().eval(), [x], "traced", remat=True), x)[0] == 2


def test_a_model_without_blocks_warns(torch, rng):
    source = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    with pytest.warns(ConversionWarning, match="repeats no block"):
        convert(source, [normal(rng, 2, 3)], "traced", remat=True)


@pytest.mark.slow
@pytest.mark.parametrize("has_names", [True, False])
def test_paddle(paddle, rng, tmp_path, has_names):
    source = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(8, 2, 40, dropout=0.2), 3)
    x = normal(rng, 4, 30, 8)
    paddle.jit.save(randomize(source, rng), str(tmp_path / "model"), [paddle.static.InputSpec([None, None, 8])])
    (tmp_path / "model.pdiparams.info").unlink(missing_ok=True)
    arguments = (source, x) if has_names else (tmp_path,)
    model, plain = load_model(*arguments, remat=True), load_model(*arguments)
    count, kept = traced_gradient(model, x)
    assert count == 3
    assert kept < traced_gradient(plain, x)[1] / 2
    assert_close(two_steps(model, x)[0], two_steps(plain, x)[0])


@pytest.mark.slow
def test_it_can_be_verified_adapted_and_quantised(torch, rng):
    source, x = randomize(residual_net(torch, depth=2), rng).eval(), normal(rng, 4, 3, 5)
    models = [convert(source, [x], "scripted", remat=remat) for remat in (True, False)]
    with strictly():
        assert verify(source, x, model=models[0], train=True).ok
        assert_close(*(two_steps(quantize(model, [x]), x)[0][0] for model in models))
        for model in models:
            add_lora(model, rank=2, targets=["up"], rngs=nnx.Rngs(0))
        assert_close(*(two_steps(model, x) for model in models))


def test_it_saves_and_can_be_asked_of_a_saved_model(torch, rng, tmp_path):
    source, x = residual_net(torch).eval(), normal(rng, 2, 3, 5)
    save_model(convert(source, [x], "traced", remat=True), tmp_path)
    assert stored.contents(load_model(tmp_path)) == stored.contents(convert(source, [x], "traced"))
    assert traced_gradient(load_model(tmp_path, remat=True), x)[0] == 3
