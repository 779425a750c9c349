"""A tied weight stands once, under the name that its source gives it first, and stays tied in every copy."""

import copy
import pickle

import jax
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, to_numpy

from converters import ConversionError, load_model

torch = pytest.importorskip("torch")
IDS = np.array([[1, 5, 2], [6, 0, 3]])


class Tied(torch.nn.Module):
    """In the alphabet, both of the layers that share the table come before the one that has it first."""

    def __init__(self):
        super().__init__()
        self.table, self.again, self.head = torch.nn.Embedding(7, 4), torch.nn.Embedding(7, 4), torch.nn.Linear(4, 7)
        self.again.weight = self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).tanh() * self.again(ids.flip(1)))


@pytest.fixture(scope="module")
def pair():
    return (source := Tied()), load_model(source, IDS)


COPIES = {
    "itself": lambda model: model,
    "clone": nnx.clone,
    "tree map": lambda model: jax.tree.map(lambda x: x, model),
    "deep copy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.parametrize("how", COPIES)
def test_the_gradient_of_all_its_uses_goes_to_its_first_name(pair, how):
    source, model = pair[0], COPIES[how](pair[1])
    assert {id(layer.embedding) for _, layer in nnx.iter_modules(model) if isinstance(layer, nnx.Embed)} == {
        id(model.head.weight)
    }
    gradients = nnx.jit(nnx.grad(lambda model: (model(IDS) ** 2).sum()))(model)
    expected = torch.autograd.grad((source(torch.tensor(IDS)) ** 2).sum(), [source.head.bias, source.table.weight])
    assert [path for path, _ in nnx.to_flat_state(gradients)] == [("head", "bias"), ("table", "embedding")]
    assert_close(jax.tree.leaves(gradients), list(map(to_numpy, expected)))


def test_a_new_table_reaches_the_layers_that_share_it(pair):
    source, model = copy.deepcopy(pair[0]), nnx.clone(pair[1])
    model.table = nnx.Embed(7, 4, rngs=nnx.Rngs(0))
    source.table.weight.data = torch.tensor(np.array(model.table.embedding[...]))
    assert_close(model(IDS), to_numpy(source(torch.tensor(IDS))))


def test_a_layer_that_is_copied_without_the_table_says_so(pair):
    with pytest.raises(ConversionError, match="Pass the whole model"):
        nnx.jit(lambda layer: layer(IDS))(pair[1].again)
