"""Each kind of layer computes what its source does once `load_weights` has filled it."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import DATA, assert_close, build, normal, randomize, to_numpy

from converters import ConversionError, load_weights
from fusedops import GRU, LSTM, MultiHeadAttention

P = functools.partial
TRANSPOSED = P(nnx.ConvTranspose, 4, 6, (2, 3), (2, 3), padding=[(1, 1), (1, 2)])

# The layer in Flax, in PyTorch and in Paddle, and the shape of an input whose channels, if any, come first.
LAYERS = {
    "linear": (P(nnx.Linear, 4, 6), lambda nn: nn.Linear(4, 6), lambda nn: nn.Linear(4, 6), (3, 4)),
    "square": (P(nnx.Linear, 4, 4), lambda nn: nn.Linear(4, 4), lambda nn: nn.Linear(4, 4), (3, 4)),
    "conv1d": (
        P(nnx.Conv, 4, 6, 3, padding=1),
        lambda nn: nn.Conv1d(4, 6, 3, padding=1),
        lambda nn: nn.Conv1D(4, 6, 3, padding=1),
        (2, 4, 7),
    ),
    "grouped": (
        P(nnx.Conv, 8, 6, (2, 3), 2, padding=0, feature_group_count=2),
        lambda nn: nn.Conv2d(8, 6, (2, 3), 2, groups=2),
        lambda nn: nn.Conv2D(8, 6, (2, 3), 2, groups=2),
        (2, 8, 5, 7),
    ),
    "conv3d": (
        P(nnx.Conv, 5, 6, (2, 3, 4), padding=0),
        lambda nn: nn.Conv3d(5, 6, (2, 3, 4)),
        lambda nn: nn.Conv3D(5, 6, (2, 3, 4)),
        (1, 5, 3, 4, 7),
    ),
    **{
        f"transposed-{mirrored}": (
            P(TRANSPOSED, transpose_kernel=mirrored),
            lambda nn: nn.ConvTranspose2d(4, 6, (2, 3), (2, 3), padding=(0, 1), output_padding=(0, 1)),
            lambda nn: nn.Conv2DTranspose(4, 6, (2, 3), (2, 3), padding=(0, 1), output_padding=(0, 1)),
            (2, 4, 5, 7),
        )
        for mirrored in (False, True)
    },
    "embed": (P(nnx.Embed, 9, 4), lambda nn: nn.Embedding(9, 4), lambda nn: nn.Embedding(9, 4), (5,)),
    "layernorm": (P(nnx.LayerNorm, 6, epsilon=1e-5), lambda nn: nn.LayerNorm(6), lambda nn: nn.LayerNorm(6), (3, 6)),
    "groupnorm": (
        P(nnx.GroupNorm, 6, 3, epsilon=1e-5),
        lambda nn: nn.GroupNorm(3, 6),
        lambda nn: nn.GroupNorm(3, 6),
        (2, 6, 4, 5),
    ),
    "batchnorm": (P(nnx.BatchNorm, 6), lambda nn: nn.BatchNorm1d(6), lambda nn: nn.BatchNorm1D(6), (2, 6, 5)),
}


def assert_computes_alike(name, source, to_tensor, rng, **options):
    make, *_, shape = LAYERS[name]
    x = rng.integers(9, size=shape) if name == "embed" else normal(rng, *shape)
    source.eval()
    layer = build(lambda rngs: make(rngs=rngs), source, **options)
    layer.eval()
    actual = layer(jnp.asarray(x)) if x.ndim == 1 else jnp.moveaxis(layer(jnp.moveaxis(x, 1, -1)), -1, 1)
    assert_close(actual, to_numpy(source(to_tensor(x))))


@pytest.mark.parametrize("name", LAYERS)
def test_stock_layers_from_pytorch(torch, rng, name):
    assert_computes_alike(name, randomize(LAYERS[name][1](torch.nn), rng), torch.tensor, rng)


@pytest.mark.parametrize("name", LAYERS)
def test_stock_layers_from_paddle(paddle, rng, name):
    assert_computes_alike(name, randomize(LAYERS[name][2](paddle.nn), rng), paddle.to_tensor, rng)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["linear", "grouped", "transposed-False"])
@pytest.mark.parametrize("form", ["weight", "weight-1", "new weight", "spectral", "new spectral", "pruned"])
def test_pytorchs_reparametrized_weights(torch, rng, name, form):
    from torch.nn import utils
    from torch.nn.utils import prune

    wrap = {
        "weight": utils.weight_norm,
        "weight-1": P(utils.weight_norm, dim=None),
        "new weight": P(utils.parametrizations.weight_norm, dim=1),
        "spectral": utils.spectral_norm,
        "new spectral": utils.parametrizations.spectral_norm,
        "pruned": P(prune.random_unstructured, name="weight", amount=0.5),
    }[form]
    source = wrap(randomize(LAYERS[name][1](torch.nn), rng))
    if "weight" in form:
        randomize(source, rng)  # or the gain would be the norm
    elif "spectral" in form:
        source(torch.ones(LAYERS[name][3]))  # a step of the power iteration
    assert_computes_alike(name, source, torch.tensor, rng)


@pytest.mark.parametrize(
    ("name", "axis"), [("linear", 0), ("linear", 1), ("square", 0), ("grouped", 0), ("conv1d", None)]
)
def test_paddles_weight_norm(paddle, rng, name, axis):
    source = paddle.nn.utils.weight_norm(LAYERS[name][2](paddle.nn), dim=axis)
    assert_computes_alike(name, randomize(source, rng), paddle.to_tensor, rng)


def test_stored_reparametrized_weights():
    case, rngs = DATA / "files" / "torch_weight_norm_names", nnx.Rngs(0)
    model = nnx.eval_shape(
        lambda rngs: nnx.Dict(
            old=nnx.Conv(3, 4, 3, rngs=rngs), new=nnx.Conv(4, 2, 3, rngs=rngs), spectral=nnx.Linear(2, 3, rngs=rngs)
        ),
        rngs,
    )
    load_weights(model, case / "model.pt")
    for name, expected in np.load(case / "effective.npz").items():
        assert_close(model[name.removesuffix(".weight")].kernel[...].T, expected)


def test_a_cell_fills_a_layer(torch, rng):
    source, x = randomize(torch.nn.GRUCell(3, 5), rng), normal(rng, 4, 3)
    layer = build(lambda rngs: GRU(3, 5, rngs=rngs), source)
    assert_close(layer(x[:, None])[0][:, 0], to_numpy(source(torch.tensor(x))))


@pytest.mark.parametrize("spelling", ["both", "flat", "nested"])
def test_either_of_paddles_names_for_a_recurrent_weight_is_enough(spelling):
    stored = np.load(DATA / "files" / "paddle2_pdparams" / "expected.npz")
    source = {name: value for name, value in stored.items() if spelling != ("flat" if "cell" in name else "nested")}
    make = P(LSTM, 4, 3, num_layers=2, bidirectional=True)
    layer = build(lambda rngs: make(rngs=rngs), source, prefix="lstm", framework="paddle")
    np.testing.assert_array_equal(layer.cells[3].kernel_ih[...].T, stored["lstm.weight_ih_l1_reverse"])


def test_an_old_attention_layer_keeps_its_lone_output_bias(torch, rng):
    source, x = torch.nn.MultiheadAttention(6, 2, bias=False), normal(rng, 5, 6)
    source.out_proj.bias = torch.nn.Parameter(torch.zeros(6))
    layer = build(lambda rngs: MultiHeadAttention(6, 2, use_bias=False, rngs=rngs), randomize(source, rng))
    assert_close(layer(x), to_numpy(source(*[torch.tensor(x)] * 3)[0]))
    assert "bias" in nnx.state(layer, nnx.Param)["out_proj"]
    with pytest.raises(ConversionError, match="Build that layer with use_bias=False"):
        build(lambda rngs: MultiHeadAttention(6, 2, rngs=rngs), source)


def test_convolution_flatten_linear(torch, rng):
    nn, x = torch.nn, normal(rng, 2, 3, 6, 7)
    source = randomize(nn.Sequential(nn.Conv2d(3, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(120, 5)), rng)

    def flatten(x):
        return jnp.moveaxis(x, -1, 1).reshape(len(x), -1)

    def make(rngs):
        conv = nnx.Conv(3, 4, (2, 2), padding=0, rngs=rngs)
        return nnx.Sequential(conv, nnx.relu, flatten, nnx.Linear(120, 5, rngs=rngs))

    assert_close(build(make, source)(jnp.moveaxis(x, 1, -1)), to_numpy(source(torch.tensor(x))))
