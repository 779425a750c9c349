"""A live module trains as in the PyTorch that is installed, and a patch that does not take hold is an error."""

import contextlib

import jax
import numpy as np
import pytest
from capturing import assert_learns_alike
from flax import nnx
from parity import assert_close, normal, randomize

from converters import ConversionError, ConversionWarning, load_model

torch = pytest.importorskip("torch")
habits = pytest.importorskip("habits", exc_type=ModuleNotFoundError)
zoo = pytest.importorskip("zoo", exc_type=ModuleNotFoundError)
nn, F = torch.nn, torch.nn.functional


def on_ties(self, x, low, high):
    signs = torch.tensor([1.0, -1, -1, 1, -1])
    return (
        x.clamp(0, 1), x.clip(min=0), x.clamp_min(1), x.clamp_max(0), x.clamp(1, 1), (x * 1).clamp_(max=1),
        x.clamp(low, high), x.clamp(low.detach(), low), x.clamp(max=high), x.clamp_min(low),
        x.clamp_max(torch.tensor(1.0)), x.fmax(low), x.fmin(high), x.maximum(low), F.hardtanh(x), F.relu6(x),
        F.margin_ranking_loss(x, low, signs), F.hinge_embedding_loss(x, signs, reduction="none"),
        F.hinge_embedding_loss(x, -signs, reduction="sum"),
        F.triplet_margin_loss(x[:, None], low[:, None], high[:, None], eps=0),
    )  # fmt: skip


@pytest.mark.parametrize("is_traced", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_on_a_tie_are_those_of_this_pytorch(is_traced):
    inputs = np.array([[-1, 0, 0.5, 1, 2], [0] * 5, [1] * 5], np.float32)
    source, example = zoo.Function(on_ties), tuple(torch.tensor(inputs))
    model = load_model(torch.jit.trace(source, example)) if is_traced else load_model(source, *example)
    assert_learns_alike(source, model, *inputs, steps=1)


def test_a_function_keeps_its_backward_pass_however_it_is_called(rng):
    class Halved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            with torch.no_grad():
                return x.mul_(3)

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 2

    class Turned(torch.autograd.Function):
        forward = staticmethod(lambda ctx, z: z * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * torch.complex(torch.ones(1), torch.ones(1) * 2))

    def forward(self, x, bound_long_ago=Halved.apply):
        y = torch.utils.checkpoint.checkpoint(self.first, x, use_reentrant=True)
        y = habits.Reversal.apply(bound_long_ago(y * 1), 3.0)
        return self.last(Turned.apply(torch.complex(y, y.sin())).abs())

    source = randomize(zoo.Function(forward, first=nn.Linear(4, 5), last=nn.Linear(5, 3)), rng)
    x = normal(rng, 2, 4)
    assert_learns_alike(source, load_model(source, x), x)
    assert Halved.forward.__name__ == "forward" and Turned.forward.__name__ == "<lambda>"  # noqa: PT018


def test_a_backward_pass_that_was_lost_raises_only_when_it_is_needed(rng):
    source, x = randomize(habits.Habit(habits.LostBackward()), rng), normal(rng, 2, 6)
    with pytest.warns(ConversionWarning, match="a gradient through it raises"):
        model = load_model(source, x)
    head = nnx.grad(lambda model: model(x).sum(), argnums=nnx.DiffState(0, nnx.PathContains("last")))(model)
    assert_close(head.last.bias[...], np.full(3, 2, np.float32))
    with pytest.raises(ConversionError, match=r"`inner`.*autograd.Function"):
        jax.grad(lambda x: model(x).sum())(x)


@pytest.mark.parametrize("part", ["BackwardCFunction", "SymInt"])
def test_a_patch_that_pytorch_does_not_reach_is_an_error(monkeypatch, part):
    from converters.frontends.torch.live import patches

    def patched(library, path, replacement, real=patches.patched):
        return contextlib.nullcontext() if part in path else real(library, path, replacement)

    monkeypatch.setattr(patches, "patched", patched)
    with pytest.raises(ConversionError, match=r"fusedops cannot .* with torch .*earlier version"):
        load_model(nn.Linear(3, 4), torch.ones(2, 3))


def test_a_patch_whose_target_is_gone_is_an_error(monkeypatch):
    monkeypatch.delattr(torch.nn.modules.transformer, "_detect_is_causal_mask")
    with pytest.raises(ConversionError, match=r"fusedops cannot replace .*_detect_is_causal_mask"):
        load_model(nn.Linear(3, 4), torch.ones(2, 3))


def test_a_patch_that_paddle_does_not_reach_is_an_error(monkeypatch):
    paddle = pytest.importorskip("paddle")
    from converters.frontends.paddle import patches

    monkeypatch.setattr(patches, "patched", lambda *args: contextlib.nullcontext())
    with pytest.raises(ConversionError, match=r"fusedops cannot capture a layer in training mode with paddle"):
        load_model(paddle.nn.Linear(3, 4), np.ones((2, 3), np.float32))
    with pytest.raises(ConversionError, match="random numbers"), patches.replacing_operators({}):
        pass
