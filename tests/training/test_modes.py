"""A live module is captured in both modes. Each of its modules then follows its own, and the source stays as it was."""

import copy
import pickle
import random

import jax
import numpy as np
import optax
import pytest
from capturing import assert_learns_alike, assert_same, census, strictly
from flax import nnx
from parity import assert_close, normal, randomize

import fusedops
from converters import ConversionError, ConversionWarning, export_weights, load_model, save_model, trainable, verify
from converters.model.display.tree import attention_calls

torch = pytest.importorskip("torch")
habits = pytest.importorskip("habits", exc_type=ModuleNotFoundError)
nn = torch.nn

call = nnx.jit(lambda model, *inputs: model(*inputs))


def captured(source, rng, **options):
    source = randomize(source, rng)
    with strictly():
        return source, load_model(source, *habits.inputs_for(source, rng, 2), **options)


def state_paths(model):
    return {".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(model))}


class Normalising(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.fc, self.norm, self.drop, self.run = nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(1.0), run

    def forward(self, x):
        return self.run(self, self.fc(x))


@pytest.mark.parametrize(
    ("run", "exports"),
    [
        (lambda self, x: self.norm(nn.Tanh()(x)), 1),
        (lambda self, x: x + self.drop(x), 1),
        (lambda self, x: self.norm(x) * (2 if self.training else 1), 2),
        (lambda self, x: (2 if self.norm.training else 1) * self.norm(x), 2),
        (lambda self, x: self.norm.forward(x), 2),
        (lambda self, x: self.norm.eval()(x), 2),
        (lambda self, x: x + torch.cond(x.abs().sum() > 0, lambda x: self.drop(x.sin()), torch.cos, (x,)), 2),
    ],
    ids=["a batch norm", "dropout", "its own mode", "a child's mode", "without hooks", "setting a mode", "in a branch"],
)
def test_a_model_is_exported_again_only_if_its_code_uses_a_mode(rng, monkeypatch, run, exports):
    programs, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: programs.append(export(*a, **k)) or programs[-1])
    source, x = randomize(Normalising(run), rng).eval(), normal(rng, 6, 4)
    model = load_model(source, normal(rng, 3, 4))
    assert len(programs) == exports
    model.train()
    assert_same(source.train(), model, x)
    model.eval()
    assert_same(source.eval(), model, x)


def test_each_module_follows_its_own_mode(rng):
    inner = nn.Sequential(habits.Factor(), habits.StochasticDepth(), habits.Factor(), habits.FunctionalNorm())
    source, model = captured(habits.Habit(inner), rng)
    x = normal(rng, 3, 5, 6)
    for evaluating in ([1], [0, 1], [1, 2, 3]):
        for each in (source, model):
            each.train()
            for index in evaluating:
                (each.inner[index].drop_path if index == 1 else each.inner[index]).eval()
        assert_same(source, model, x)
    assert_same(source.eval(), nnx.view(model, deterministic=True, use_running_average=True), x)


def test_three_steps_with_replaced_layers_and_static_statistics(rng):
    source = habits.AuxiliaryHead()
    source.aux[1].p = 0.0
    source, model = captured(source, rng, static_batchnorm=True)
    assert {"aux.0.mean", "aux.2.kernel", "first.kernel"} <= state_paths(model)
    for owner, twin, name in ((source, model, "last"), (source.aux, model.aux, "2")):
        setattr(owner, name, old := randomize(nn.Linear(8, 3), rng))
        setattr(twin, name, new := nnx.Linear(8, 3, rngs=nnx.Rngs(0)))
        new.kernel[...], new.bias[...] = old.weight.detach().numpy().T, old.bias.detach().numpy()
    source.train().aux[0].eval()
    model.train()
    assert_learns_alike(source, model, normal(rng, 4, 5, 6), steps=3)


@pytest.mark.parametrize("name", ["no momentum", "spectral norm", "max norm", "data"])
@pytest.mark.slow
def test_state_moves_as_in_the_source_and_is_saved(rng, tmp_path, name):
    source, model = captured(habits.HABITS[name](), rng)
    model.train()
    source, model = assert_learns_alike(source.train(), model, *habits.inputs_for(source, rng, 4), steps=3)
    save_model(model, tmp_path)
    weights = export_weights(load_model(tmp_path), "torch")
    assert_close([weights[name] for name in source.state_dict()], list(source.state_dict().values()))


def test_other_outputs_in_training_give_those_of_eval_mode(rng):
    source, x = randomize(habits.OtherOutputs(), rng), normal(rng, 3, 5, 6)
    with pytest.warns(ConversionWarning, match="other outputs"):
        model = load_model(source, x)
    model.train()
    assert_close(call(model, x), source(torch.tensor(x)).logits.detach())


@pytest.mark.parametrize("has_dropout", [False, True])
def test_stochastic_depth_is_fresh_at_each_step_and_has_its_own_stream(rng, tmp_path, has_dropout):
    source = nn.Sequential(habits.DropPath(), nn.Dropout(0.0) if has_dropout else nn.Identity())
    x = np.ones((4000, 1, 2), np.float32)
    save_model(load_model(source, x[:2]), tmp_path)
    model, twin = load_model(tmp_path), pickle.loads(pickle.dumps(load_model(tmp_path)))
    assert state_paths(model) == {
        f"{layer}.rngs.{part}" for layer in range(1 + has_dropout) for part in ("key", "count")
    }
    assert (call(model, x) == 1).all()
    model.train()
    twin.train()
    first, second, alone = call(model, x), call(model, x), call(model[0], x)
    assert (call(twin, x) == first).all()
    assert (first != second).any()
    for y in (first, second, alone):
        assert_close([np.unique(y), (y == 0).mean()], [np.array([0, 4 / 3]), 0.25], 0.02)


@pytest.mark.parametrize("attention", ["Attention", "EagerAttention", "GuardedAttention", "SharpenedAttention"])
def test_attention_keeps_its_layers_and_its_dropout(rng, attention):
    source, x = habits.Habit(getattr(habits, attention)()), normal(rng, 2, 5, 6)
    source, model = captured(source, rng)
    assert export_weights(model, "torch").keys() == source.state_dict().keys()
    assert census(model)["Linear"] == sum(isinstance(layer, nn.Linear) for layer in source.modules())
    assert "uses the fused kernel" in attention_calls(model)[1]
    model.train()
    assert (call(model, x) != call(model, x)).any() == (attention != "SharpenedAttention")


def test_a_layer_with_code_for_training_keeps_that_code(rng):
    _, model = captured(habits.Habit(habits.NoisyLinear(8, 8)), rng)
    assert state_paths(model.inner) == {"weight", "bias", "rngs.key", "rngs.count"}
    model.train()
    assert (call(model, x := normal(rng, 2, 5, 6)) != call(model, x)).any()


def test_the_source_is_left_as_it_was(rng):
    class Freezing(habits.Habit):
        def train(self, mode=True):
            self.first.requires_grad_(not mode)
            return super().train(mode)

    inner = [habits.WarmUp(), habits.SpecAugment(), habits.PythonCoin(), nn.BatchNorm1d(5), habits.ThroughData()]
    source = randomize(Freezing(nn.Sequential(*inner, nn.utils.spectral_norm(nn.Linear(8, 8)))), rng)
    source.inner[3].eval()

    def outline():
        modules = [(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in source.modules()]
        randomness = torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()
        return modules, [w.requires_grad for w in source.parameters()], source.inner[0].steps, randomness

    before, weights = outline(), copy.deepcopy(source.state_dict())
    with pytest.warns(ConversionWarning) as caught:
        model = load_model(source, normal(rng, 1, 5, 6))
    report = verify(source, normal(rng, 2, 5, 6), model=model, train=True)
    assert outline() == before
    torch.testing.assert_close(source.state_dict(), weights, rtol=0, atol=0)
    assert [str(w.message).partition(":")[0] for w in caught] == [
        "`inner.1`, `inner.2`",
        "`inner.0`",
        "`first.weight`, `first.bias`",
    ]
    assert report.random_sites[0] == ("inner.1", "from NumPy or `random`", None)


def test_a_train_method_that_writes_weights_never_reaches_the_source(rng):
    source, x = randomize(habits.Habit(habits.Merging(8, 8)), rng), normal(rng, 2, 5, 6)
    weights = copy.deepcopy(source.state_dict())
    with pytest.warns(ConversionWarning, match="`train\\(\\)` changes its weights"):
        model = load_model(source, x)
    torch.testing.assert_close(source.state_dict(), weights, rtol=0, atol=0)
    assert_same(source, model, x)


def test_a_layer_that_cannot_be_captured_bakes_nothing_in_and_costs_no_other(rng):
    source = randomize(habits.Habit(nn.Sequential(habits.LayerDrop(0.9), habits.SpecAugment())), rng)
    with pytest.warns(ConversionWarning):
        model = load_model(source, x := normal(rng, 2, 5, 6))
    model.train()
    source.inner[0].rate, source.inner[1] = 0.0, nn.Dropout(0.1)
    assert verify(source, x, model=model, train=True).ok


def test_frozen_weights_are_params_that_trainable_leaves_out(rng, tmp_path):
    source, x = habits.partly_frozen(), normal(rng, 2, 5, 6)
    with pytest.warns(ConversionWarning, match="converters.trainable"):
        save_model(load_model(source, x), tmp_path)
    with pytest.warns(ConversionWarning, match="converters.trainable"):
        model = load_model(tmp_path)
    assert "Differs from its source:\n- `first.weight`, `first.bias`: frozen" in str(model)
    model.last = nnx.Linear(8, 2, rngs=nnx.Rngs(0))
    before = jax.tree.map(np.array, nnx.state(model, nnx.Param))
    optimizer = nnx.Optimizer(model, optax.adamw(0.1), wrt=trainable)
    optimizer.update(model, nnx.jit(nnx.grad(lambda m: m(x).sum(), argnums=nnx.DiffState(0, trainable)))(model))
    assert (model.first.kernel[...] == before["first"]["kernel"][...]).all()
    assert (model.last.kernel[...] != before["last"]["kernel"][...]).all()


def test_verify_finds_a_wrong_rate_and_a_wrong_momentum(rng):
    source, model = captured(habits.Habit(nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(5), nn.Dropout(0.3))), rng)
    x = normal(rng, 3, 5, 6)
    model.inner[1].momentum = 0.5
    assert verify(source, x, model=model).ok
    assert verify(source, x, model=model, train=True).first_divergence == "buffer inner.1.running_mean"
    model.inner[2].rate = 0.2
    verdict = verify(source, x, model=model, train=True).verdict
    assert "in inner.2`. The source draws dropout 0.3 there, and the model dropout 0.2." in verdict


def test_packed_sequences_become_lengths(rng):
    source, model = captured(habits.Tagger(), rng)
    assert (type(model.lstm), model.lstm.batch_first, model.gru.batch_first) == (fusedops.LSTM, True, False)
    x, lengths = normal(rng, 3, 7, 6), np.array([2, 4, 1])
    expected, hidden = jax.tree.map(torch.Tensor.detach, source.eval()(torch.tensor(x), torch.tensor(lengths)))
    x[np.arange(7) >= lengths[:, None]] = np.nan
    padded, ours = call(model, x, lengths)
    assert padded.shape == (3, 7, 3)
    assert_close([padded[:, :4], ours], [expected, hidden])
    assert model(x, lengths)[0].shape == expected.shape


def test_the_rows_of_a_packed_sequence_are_exact_or_refused(rng):
    source, model = captured(habits.OnPackedRows(), rng)
    inputs = normal(rng, 3, 6, 6), np.array([2, 4, 1])
    assert_close(model(*inputs), [y.detach() for y in source(*map(torch.tensor, inputs))])
    with pytest.raises(ConversionError, match=r"`data` of a packed sequence.*outside `jit`"):
        call(model, *inputs)
