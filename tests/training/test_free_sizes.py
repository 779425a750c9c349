"""Sizes and forms of inputs that a capture must leave free."""

import functools
import math

import jax
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, assert_trains_alike, normal, randomize, to_numpy

from converters import ConversionError, ConversionWarning, load_model

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.filterwarnings("error::converters.ConversionWarning")


def call(model, *inputs):
    return model(*inputs)


class SameConv(torch.nn.Conv2d):
    """Pads as TensorFlow does."""

    def forward(self, x):
        pads = []
        for size in reversed(x.shape[2:]):
            total = max((math.ceil(size / self.stride[0]) - 1) * self.stride[0] + self.kernel_size[0] - size, 0)
            pads += [total // 2, total - total // 2]
        return super().forward(F.pad(x, pads)).tanh()


class Windows(torch.nn.Module):
    """Pads an image to whole windows, mixes the pixels of each, and crops it again."""

    def __init__(self, side):
        super().__init__()
        self.side, self.mix = side, torch.nn.Linear(side * side, side * side)

    def forward(self, x):
        (batch, channels, height, width), side = x.shape, self.side
        padded = F.pad(x, (0, (side - width % side) % side, 0, (side - height % side) % side))
        rows, columns = padded.shape[2] // side, padded.shape[3] // side
        windows = padded.view(batch, channels, rows, side, columns, side).transpose(3, 4).contiguous()
        mixed = self.mix(windows.view(-1, side * side)).view(-1, channels, rows, columns, side, side)
        image = mixed.transpose(3, 4).contiguous().view(padded.shape)
        return (x + image[:, :, :height, :width].contiguous()) / 4


def test_padded_images_may_have_any_size(rng):
    layers = [SameConv(3, 4, 3, 2), Windows(3), SameConv(4, 2, 5, 1), SameConv(2, 5, 3, 2), Windows(6)]
    source = randomize(torch.nn.Sequential(*layers), rng).eval()
    model = load_model(source, normal(rng, 2, 3, 24, 24))  # no window is padded, and the last layer has only one
    assert_trains_alike(source, model, call, call, [normal(rng, 3, 3, 29, 51)], steps=1)
    x = normal(rng, 1, 3, 13, 48)
    assert_close(nnx.jit(call)(model, x), to_numpy(source(torch.tensor(x))))


def test_a_branch_that_only_small_images_take_is_warned_of(rng):
    class Pool(torch.nn.Module):
        def forward(self, x):
            return x if min(x.shape[2:]) <= 7 else F.avg_pool2d(x, 2)

    with pytest.warns(ConversionWarning, match=r"had to fix `x.shape\[2\]` at 7, `x.shape\[3\]` at 6"):
        load_model(Pool(), normal(rng, 2, 3, 7, 6))


def test_len_leaves_the_batch_free(rng):
    class Mean(torch.nn.Module):
        def forward(self, x):
            numbered = x.reshape(len(x), -1) * torch.arange(len(x))[:, None]
            return numbered.sum(0) / (len(x) * len(x.shape))

    model, x = load_model(Mean(), normal(rng, 2, 3, 4)), normal(rng, 5, 6, 7)
    assert_close(nnx.jit(call)(model, x), to_numpy(Mean()(torch.tensor(x))))
    assert "len" not in globals()


@pytest.mark.parametrize(("example", "other"), [(2, 11), (11, 1)])
def test_a_branch_that_only_chooses_a_layout_limits_no_size(example, other, rng):
    class Layout(torch.nn.Module):
        def forward(self, x):
            x = x.transpose(1, 2)
            if x.shape[0] >= 8:
                x = x.contiguous()
            return x.flatten(1).cumsum(1)

    model, x = load_model(Layout(), normal(rng, example, 3, 4)), normal(rng, other, 5, 6)
    assert_close(nnx.jit(call)(model, x), to_numpy(Layout()(torch.tensor(x))))


def test_a_limit_is_warned_of_unless_the_source_has_it_too(rng):
    class Chunks(torch.nn.Module):
        def forward(self, x, scale):
            return sum(x[:, 32 * chunk : 32 * (chunk + 1)].sum(1) for chunk in range((x.shape[1] + 31) // 32)) * scale

    class Positions(torch.nn.Module):
        def forward(self, x):
            return x + torch.arange(32.0)[: x.shape[1]]

    load_model(Positions(), normal(rng, 2, 7))
    with pytest.warns(ConversionWarning, match=r"had to limit `x.shape\[1\]` to 32"):
        model = load_model(Chunks(), normal(rng, 2, 7), normal(rng, 2))
    x, scale = normal(rng, 3, 70), normal(rng, 3)
    with pytest.raises(ConversionError, match="an example of this size"):
        model(x, scale)
    with pytest.warns(ConversionWarning, match="had to limit"):
        model = load_model(Chunks(), x, scale)
    assert_close(model(x, scale), to_numpy(Chunks()(torch.tensor(x), torch.tensor(scale))))


@pytest.mark.parametrize("seed", range(20))
def test_a_simplified_formula_has_the_same_values(seed):
    import sympy
    from torch.utils._sympy.functions import FloorDiv, Max, Min, PythonMod

    from converters.frontends.torch.live.formulas import simplified

    rng = np.random.default_rng(seed)
    size = formula = sympy.Symbol("size", integer=True, positive=True)
    steps = [
        lambda n, k: n + PythonMod(k - PythonMod(n, k), k),
        lambda n, k: FloorDiv(n + 1, k) + 1,
        lambda n, k: k * n + 1,
        lambda n, k: Max(n, k),
        lambda n, k: Min(n, 9_000 * k),
    ]
    for step in rng.choice(steps, 3, p=[0.3, 0.3, 0.2, 0.1, 0.1]):
        formula = step(formula, sympy.Integer(rng.integers(2, 8)))
    for value in (1, 2, 3, *map(int, rng.integers(4, 300, 5)), 10**6 + 3):
        assert simplified(formula).subs(size, value) == formula.subs(size, value)


class Denoiser(torch.nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.combine, self.linear = combine, torch.nn.Linear(4, 5)

    def forward(self, x, timestep):
        timestep = torch.as_tensor(timestep).to(x.device)
        dtype = torch.promote_types(timestep.dtype, x.dtype)
        return self.linear(x) * self.combine(timestep.to(dtype)).expand(x.shape[0])[:, None]


@pytest.mark.parametrize("example", [np.array([3, 8]), np.array([3.5], np.float32)])
def test_one_timestep_serves_a_whole_batch(example, rng):
    source = randomize(Denoiser(torch.sin), rng)
    model = load_model(source, normal(rng, len(example), 4), example)
    x = normal(rng, 3, 4)
    for timestep in (7, 2.5, np.array(7), np.array([7]), np.array([1, 2, 3])):
        expected = to_numpy(source(torch.tensor(x), torch.tensor(timestep)))
        assert_close(model(x, timestep), expected)
        assert_close(nnx.jit(call)(model, x, timestep), expected)


def test_one_timestep_is_refused_where_it_means_something_else(rng):
    model = load_model(Denoiser(lambda t: t * t.sum()), normal(rng, 2, 4), np.array([3, 8]))
    with pytest.raises(ConversionError, match="`timestep` as a tensor of 1 axes"):
        model(normal(rng, 3, 4), 7)


def test_a_cache_behind_a_decorator_keeps_nothing_of_the_capture(rng):
    def cached(method):
        remembering = functools.lru_cache(method)
        return lambda *args: (method if torch.compiler.is_exporting() else remembering)(*args)

    class Ramp(torch.nn.Module):
        @cached
        def ramp(self, length):
            return torch.arange(length)

        def forward(self, x):
            return x + self.ramp(int(x.shape[0]))

    source = Ramp()
    with pytest.warns(ConversionWarning, match="had to fix"):
        load_model(source, torch.zeros(3))
    assert source(torch.zeros(6)).tolist() == list(range(6))


def test_values_that_a_mask_hides_may_overflow(rng):
    class Decay(torch.nn.Module):
        def forward(self, x):
            total = (-30 * x.abs()).cumsum(-1)
            later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            return (total[:, :, None] - total[:, None]).masked_fill(later, -math.inf).exp()

    model = load_model(Decay(), normal(rng, 2, 5))
    x = torch.tensor(normal(rng, 3, 9), requires_grad=True)
    Decay()(x).sum().backward()
    assert_close(jax.jit(jax.grad(lambda x: model(x).sum()))(to_numpy(x)), to_numpy(x.grad), 1e-4)
