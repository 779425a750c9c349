"""A step that donates its model and optimizer works with every feature, and deletes nothing else."""

import numpy as np
import optax
import pytest
from flax import nnx
from parity import assert_close, normal, randomize, to_numpy

import converters


@pytest.mark.parametrize("feature", ["plain", "adapters", "merged", "int8", "reloaded"])
def test_donating(feature, torch, rng, tmp_path):
    nn = torch.nn
    layers = [nn.Linear(9, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 9), nn.Dropout(0.2), nn.Linear(9, 9)]
    layers[5].weight = layers[3].weight
    source, x = randomize(nn.Sequential(*layers), rng).eval(), normal(rng, 10, 9)
    expected = to_numpy(source(torch.tensor(x)))
    model = original = converters.load_model(source, x)
    if feature in ("adapters", "merged", "reloaded"):
        converters.add_lora(model, rank=2, rngs=nnx.Rngs(0))
    if feature == "merged":
        converters.merge_lora(model)
    elif feature == "int8":
        model = converters.quantize(model, [x])
    elif feature == "reloaded":
        converters.save_model(model, tmp_path / "before")
        model = converters.load_model(tmp_path / "before")
    trained = nnx.LoRAParam if feature in ("adapters", "reloaded") else converters.trainable
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=trained)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(x).var(), argnums=nnx.DiffState(0, trained))(model))

    before = np.array(model(x))
    model.train()
    step(model, optimizer)
    step(model, optimizer)
    model.eval()

    assert not np.allclose(model(x), before, atol=1e-3)
    converters.save_model(model, tmp_path / "after")
    assert_close(converters.load_model(tmp_path / "after")(x), model(x))
    assert converters.export_weights(model, "torch").keys() == source.state_dict().keys()
    assert_close(to_numpy(source(torch.tensor(x))), expected)
    if model is not original:
        assert_close(original(x), expected)
