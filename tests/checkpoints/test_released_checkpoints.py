"""Released models, written again in Flax: they give PyTorch's outputs, and learn a new task."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import released
from flax import nnx
from parity import assert_close, build, to_numpy

from fusedops import LSTM, BatchNorm

pytestmark = pytest.mark.download


class VoiceEncoder(nnx.Module):
    def __init__(self, rngs):
        self.lstm = LSTM(40, 256, num_layers=3, rngs=rngs)
        self.linear = nnx.Linear(256, 256, rngs=rngs)

    def __call__(self, mels):
        _, (h, _) = self.lstm(mels)
        embedding = nnx.relu(self.linear(h[-1]))
        return embedding / jnp.linalg.norm(embedding, axis=1, keepdims=True)


def conv(inputs, outputs, size, stride, rngs):
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs, width, rngs):
        stride = width // inputs
        self.conv1, self.bn1 = conv(inputs, width, 3, stride, rngs), BatchNorm(width)
        self.conv2, self.bn2 = conv(width, width, 3, 1, rngs), BatchNorm(width)
        self.downsample = nnx.Sequential(conv(inputs, width, 1, stride, rngs), BatchNorm(width)) if stride > 1 else None

    def __call__(self, x):
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        return nnx.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet18(nnx.Module):
    def __init__(self, rngs):
        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), BatchNorm(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nnx.Sequential(Block(max(width // 2, 64), width, rngs), Block(width, width, rngs))
            for width in (64, 128, 256, 512)
        )
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((1, 2)))


call = nnx.jit(lambda model, x: model(x))


@pytest.fixture(autouse=True)
def optimized():
    """Here running costs more than compiling."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def encoder():
    return build(VoiceEncoder, released.resemblyzer(), rename={"similarity_weight": None, "similarity_bias": None})


@pytest.fixture
def resnet():
    model = build(ResNet18, released.resnet18())
    model.eval()
    return model


@pytest.fixture
def datasets():
    return pytest.importorskip("sklearn.datasets")


def assert_learns_digits(model, inputs, labels, rate, steps):
    """Fine-tunes every weight, and checks the accuracy on digits that were held out."""
    order = np.random.default_rng(0).permutation(len(inputs))
    held_out, seen = order[:200], order[200:]
    optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(rate, steps)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        loss = nnx.grad(lambda model: optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean())
        optimizer.update(model, loss(model))

    def accuracy():
        model.eval()
        return (call(model, inputs[held_out]).argmax(-1) == labels[held_out]).mean()

    before, weights = accuracy(), jax.tree.leaves(nnx.state(model, nnx.Param))
    model.train()
    for batch in np.random.default_rng(1).choice(seen, (steps, 32)):
        step(model, optimizer, inputs[batch], labels[batch])
    assert before < 0.3
    assert accuracy() > 0.8
    assert all((a != b).any() for a, b in zip(weights, jax.tree.leaves(nnx.state(model, nnx.Param)), strict=True))


def test_resemblyzer_matches_pytorch(torch, rng, encoder):
    mels = rng.lognormal(-4, 2, (2, 160, 40)).astype(np.float32)
    assert_close(call(encoder, mels), to_numpy(released.torch_resemblyzer()(torch.tensor(mels))), 1e-4)


def test_resnet18_matches_pytorch(torch, datasets, resnet):
    photos = np.stack(datasets.load_sample_images().images)[:, 100:324, 200:424] / 255
    x = ((photos - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
    assert_close(call(resnet, x), to_numpy(released.torch_resnet18()(torch.tensor(x).permute(0, 3, 1, 2))), 1e-4)


def test_resemblyzer_fine_tunes(datasets, encoder):
    digits = datasets.load_digits()
    spectrograms = (digits.images.repeat(5, axis=2) / 160).astype(np.float32)
    model = nnx.Sequential(encoder, lambda embedding: 16 * embedding, nnx.Linear(256, 10, rngs=nnx.Rngs(0)))
    assert_learns_digits(model, spectrograms, digits.target, 2e-3, 150)


def test_resnet18_fine_tunes(datasets, resnet):
    digits = datasets.load_digits()
    images = np.kron(digits.images[..., None] / 8 - 1, np.ones((1, 4, 4, 3))).astype(np.float32)
    resnet.fc = nnx.Linear(512, 10, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    resnet.set_attributes(momentum=0.6)  # the statistics have few steps in which to follow the weights
    assert_learns_digits(resnet, images, digits.target, 6e-3, 30)
