"""`load_model(..., methods=...)`."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, assert_trains_alike, normal, randomize, to_numpy
from written import write

import converters
from converters import ConversionError, ConversionWarning

torch = pytest.importorskip("torch")
nn = torch.nn


class DiagonalGaussianDistribution:
    """As in diffusers."""

    def __init__(self, parameters):
        self.mean, self.logvar = parameters.chunk(2, dim=1)
        self.std = (0.5 * self.logvar).exp()

    def mode(self):
        return self.mean

    def kl(self):
        return 0.5 * (self.mean**2 + self.std**2 - 1 - self.logvar).sum(1)


@dataclasses.dataclass
class Scored:
    score: torch.Tensor
    label: str = "unused"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 6)

    def forward(self, x):
        return x + self.fc(x).tanh()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6))
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.to_latents, self.decoder, self.critic = nn.Linear(6, 4), nn.Linear(2, 5), nn.Linear(5, 3)
        self.drop = nn.Dropout(0.5)
        self.offsets = torch.linspace(0, 1, 3)

    def features(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return x

    def encode(self, x):
        return DiagonalGaussianDistribution(self.to_latents(self.features(x)))

    def decode(self, z, scale=1.0, shift=None, as_tuple=False):
        y = self.decoder(z) * scale + (0 if shift is None else shift)
        return (y,) if as_tuple else y

    def forward(self, x):
        return self.decode(self.encode(x).mode(), as_tuple=True)[0]

    def judge(self, x):
        return Scored(self.drop(self.critic(self(x))) + self.offsets)

    def first_block(self, x):
        return self.blocks[0](self.stem(x))

    def branching(self, x):
        return x if x.sum() > 0 else -x


def build():
    return randomize(Autoencoder(), np.random.default_rng(0)).eval()


@pytest.fixture(scope="module")
def converted():
    return converters.load_model(build(), torch.ones(4, 5), methods=["features", "encode", "decode", "judge"])


@pytest.fixture
def model(converted):
    return nnx.clone(converted)


def results(model, x, z):
    latents = model.encode(x)
    return model(x), model.features(x), latents.mode(), latents.kl(), model.decode(z), model.judge(x).score


def assert_same(model, source, rng):
    x, z = normal(rng, 7, 5), normal(rng, 3, 2)
    expected = results(source, torch.tensor(x), torch.tensor(z))
    assert_close(nnx.jit(results)(model, x, z), list(map(to_numpy, expected)))


def test_methods_train_the_same_weights(model, rng):
    source = build().train()
    model.train()
    source.drop.eval()
    model.drop.eval()
    assert_trains_alike(source, model, results, results, [normal(rng, 7, 5), normal(rng, 3, 2)])


def test_a_layer_that_only_a_method_calls_follows_the_mode(model, rng):
    x = normal(rng, 50, 5)
    is_dropped = lambda: np.isclose(model.judge(x).score, np.linspace(0, 1, 3))  # noqa: E731
    assert isinstance(model.critic, nnx.Linear)
    assert not is_dropped().any()
    model.train()
    assert 0.3 < is_dropped().mean() < 0.7


def test_edits_reach_all_methods_and_survive_saving(model, rng, tmp_path):
    source = build()
    del source.blocks[1], model.blocks[1]
    source.blocks[0], model.blocks[0] = nn.ReLU(), nnx.relu
    assert_same(model, source, rng)
    converters.save_model(model, tmp_path / "saved")
    assert_same(converters.load_model(tmp_path / "saved", methods="encode"), source, rng)
    with jax.numpy_rank_promotion("allow"):
        assert_same(write(model, tmp_path / "written")[0], source, rng)


def test_adapters_reach_all_methods(model, rng):
    converters.add_lora(model, rank=2, targets=["critic", "fc"], rngs=nnx.Rngs(0))
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: normal(rng, *x.shape), adapters))
    source = build()
    source.load_state_dict({name: torch.tensor(x) for name, x in converters.export_weights(model, "torch").items()})
    assert_same(model, source, rng)


def test_a_distribution_is_sampled_with_a_key(model, rng):
    x, key = normal(rng, 7, 5), jax.random.key(0)
    latents, expected = nnx.jit(lambda model: model.encode(x))(model), build().encode(torch.tensor(x))
    noise = np.asarray(jax.random.normal(key, (7, 2)))
    assert_close(latents.sample(key), to_numpy(expected.mean) + to_numpy(expected.std) * noise)
    assert_close(latents.logvar, to_numpy(expected.logvar))


def test_each_method_may_have_inputs_of_its_own(rng):
    source, x, z, shift = build(), normal(rng, 7, 5), normal(rng, 3, 2), normal(rng, 3, 5)
    source.register_forward_hook(lambda *_: 1 / 0)  # it belongs to `forward` alone
    own = {"decode": {"shift": np.ones((4, 5)), "z": torch.ones(4, 2)}, "first_block": (x,), "features": x}
    model = converters.load_model(source, methods=own)
    assert "forward" not in vars(source)
    expected = to_numpy(source.decode(torch.tensor(z), shift=torch.tensor(shift)))
    assert_close(model.decode(z, shift=shift), expected)
    assert_close(model.decode(z, 1.0, shift), expected)
    assert_close(model.first_block(x), to_numpy(source.first_block(torch.tensor(x))))
    with pytest.raises(ConversionError, match=r"captured with `scale=1\.0`, but got an array"):
        model.decode(z, shift, shift)
    with pytest.raises(ConversionError, match="has no method `forward`"):
        model(x)
    with pytest.raises(ConversionError, match="cannot be changed"):  # `first_block` picks one by its number
        del model.blocks[0]


def test_an_option_keeps_the_default_of_the_source(rng):
    source, z = build(), normal(rng, 3, 2)
    model = converters.load_model(source, methods={"decode": (z, 2.0)})
    assert_close(model.decode(z, scale=2.0), to_numpy(source.decode(torch.tensor(z), 2.0)))
    with pytest.raises(ConversionError, match=r"`scale` fixed at 2\.0, but got 1\.0"):
        model.decode(z)


def test_a_method_whose_training_cannot_be_captured_keeps_its_dropout(rng):
    class Changing(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout(0.5)

        def forward(self, x):
            return self.drop(x)

        def other(self, x):
            return self.drop(x) * (2 if self.drop.training and x.sum() > 0 else 1)

    with pytest.warns(ConversionWarning, match="`other`, `drop`: in training"):
        model = converters.load_model(Changing(), torch.ones(2, 3), methods=["other"])
    x = np.ones((9, 8), np.float32)
    assert_close(model.other(x), x)
    model.train()
    assert set(np.unique(model.other(x))) == set(np.unique(model(x))) == {0, 2}


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (["encoder"], "no method of this Autoencoder. It has .'encode'"),
        (["stem"], "no method"),
        (["train"], "needs the name `train`"),
        (["stem.forward"], "the model's own methods"),
        ({"decode": {"latents": torch.ones(2, 2)}}, "do not fit `decode`"),
        (["branching"], "Cannot convert the method `branching`.*branches on a tensor's value"),
    ],
)
def test_refusals(methods, message):
    with pytest.raises(ConversionError, match=message):
        converters.load_model(build(), torch.ones(4, 5), methods=methods)


def test_a_trace_has_no_other_methods():
    with pytest.raises(ConversionError, match="has no code for"):
        converters.load_model(torch.jit.trace(build(), torch.ones(4, 5)), methods=["encode"])
