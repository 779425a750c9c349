"""A weight's name follows from where it is. An edited model exports what its source does after the same edits."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, to_numpy

from converters import ConversionError, export_weights, load_model, load_weights, save_model, verify

torch = pytest.importorskip("torch")
nn = torch.nn

X = np.random.default_rng(0).standard_normal((3, 5, 6), np.float32)


class InputsFirst(nn.Module):
    """A linear layer as GPT-2 has them."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(inputs, outputs)), nn.Parameter(torch.empty(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.reshape(-1, x.size(-1)), self.weight).view(*x.shape[:-1], len(self.bias))


class Block(nn.Module):
    """It has each kind of tensor that the layout table cannot name by itself."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
        self.square, self.train_gate = InputsFirst(6, 6), nn.Linear(6, 6)
        self.norm = nn.BatchNorm1d(6)
        self.second_name = self.train_gate.weight
        self.register_buffer("scale", torch.ones(6))

    def forward(self, x):
        x = x + self.attention(x, x, x, need_weights=False)[0] * torch.tensor([1.0, 2, 1, 2, 1, 2])
        x = self.square(x) * self.scale + self.train_gate(x) + x @ self.second_name
        return self.norm(x.mT).mT.tanh()


def randomized(source):
    torch.manual_seed(0)
    for number, (name, tensor) in enumerate(source.state_dict().items()):
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "var" in name else -0.7, 0.7)
        elif name.endswith("tracked"):
            tensor.fill_(number)
    return source.eval()


@pytest.fixture(scope="module")
def original():
    source = randomized(nn.Sequential(Block(), Block(), Block()))
    return source, load_model(source, X)


@pytest.fixture
def pair(original):
    return copy.deepcopy(original[0]), nnx.clone(original[1])


def assert_exports(model, source):
    exported = export_weights(model, "torch")
    assert exported.keys() == source.state_dict().keys()
    for name, tensor in source.state_dict().items():
        np.testing.assert_array_equal(exported[name], to_numpy(tensor), name)


def swap(layers, clone):
    layers[0], layers[2] = layers[2], layers[0]


def delete(layers, clone):
    del layers[0]


def append_a_clone(layers, clone):
    layers.append(clone(layers[1]))


def repeat_a_block(layers, clone):
    layers.insert(0, layers[2])


def swap_inner_layers(layers, clone):
    layers[0].square, layers[1].square = layers[1].square, layers[0].square
    layers[0].norm, layers[2].norm = layers[2].norm, layers[0].norm


@pytest.mark.parametrize("edit", [swap, delete, append_a_clone, repeat_a_block, swap_inner_layers])
def test_an_edited_model_exports_the_edited_source(pair, tmp_path, edit):
    source, model = pair
    edit(source, copy.deepcopy)
    edit(model, nnx.clone)
    assert_exports(model, source)
    save_model(model, tmp_path)
    assert_exports(load_model(tmp_path), source)


def test_a_part_exports_its_own_state_dict(pair):
    source, model = pair
    assert_exports(model[1], source[1])
    assert_exports(model[1:], source[1:])


def test_a_new_layer_gets_the_layout_of_its_place(pair):
    source, model = pair
    model[1].square = nnx.Linear(6, 6, rngs=nnx.Rngs(0))
    model[1].attention.k_proj = nnx.Linear(6, 6, rngs=nnx.Rngs(1))
    source.load_state_dict({name: torch.tensor(x) for name, x in export_weights(model, "torch").items()})
    assert_close(model(X), to_numpy(source(torch.tensor(X))))

    model[1].attention.k_proj = nnx.Linear(6, 6, use_bias=False, rngs=nnx.Rngs(1))
    with pytest.raises(ConversionError, match=r"Only a part of '1\.attention\.in_proj_bias'"):
        export_weights(model, "torch")


def test_weights_load_into_an_edited_model(pair):
    source, model = pair
    del source[0], model[0]
    assert load_weights(model, randomized(source).state_dict()).ok
    assert_exports(model, source)
    del source[0], model[0]
    assert_exports(model, source)


def test_a_weight_that_only_a_distant_reader_still_has_is_refused():
    class Reader(nn.Module):
        def forward(self, x):
            return x @ self.others[0].weight

    source = nn.Sequential(nn.Linear(6, 6), Reader())
    source[1].others = [source[0]]
    model = load_model(source, X)
    assert_exports(model, source)
    model[0] = nnx.Linear(6, 6, rngs=nnx.Rngs(0))
    with pytest.raises(ConversionError, match="has no name in the source"):
        export_weights(model, "torch")


def assert_stack(blocks):
    assert len({nnx.graphdef(block) for block in blocks}) == 1
    return nnx.merge(nnx.graphdef(blocks[0]), jax.tree.map(lambda *xs: jnp.stack(xs), *map(nnx.state, blocks)))


def test_equal_blocks_run_under_scan():
    source = randomized(nn.Sequential(Block(), Block(), Block()))
    for block in source:
        block.norm.num_batches_tracked.fill_(7)
    stacked = assert_stack(list(load_model(source, X)))
    run = nnx.scan(lambda block, x: block(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    assert_close(run(stacked, jnp.asarray(X)), to_numpy(source(torch.tensor(X))))


@pytest.mark.slow
def test_the_layers_of_pytorchs_encoder_stack():
    layer = nn.TransformerEncoderLayer(6, 2, 10, batch_first=True)
    assert_stack(list(load_model(randomized(nn.TransformerEncoder(layer, 3)), X).layers))


def test_verify_takes_an_edited_model_and_counts_its_parameters(pair):
    source, model = pair
    for layers in (source, model):
        layers[0] = layers[2]
        del layers[1]
    report = verify(source, X, model=model)
    assert report.ok
    assert report.gradients.keys() == {"input 0", *dict(source.named_parameters())}
    assert report.parameters == (sum(weight.numel() for weight in source.parameters()),) * 2

    model[1].spare = nnx.Param(jnp.zeros(7))
    report = verify(source, X, model=model)
    assert report.first_divergence == "number of parameters"
    assert f"has {report.parameters.source + 7} parameters" in str(report)
