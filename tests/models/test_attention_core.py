"""Attention that is written by hand runs through the kernel, and gives PyTorch's results for every form of mask."""

import math

import jax
import numpy as np
import pytest
from capturing import assert_learns_alike, assert_same, convert
from flax import nnx
from parity import assert_close, normal
from typer.testing import CliRunner

from converters import save_model
from converters.cli import app

torch = pytest.importorskip("torch")
zoo = pytest.importorskip("zoo", exc_type=ModuleNotFoundError)

LENGTH = 71


def future(q):
    return torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)


def filled_then_added(self, q, k, v, keep):
    scores = torch.where(~future(q), q @ k.transpose(-1, -2) / 3, torch.full([], -1e4))
    return self.softmax(scores + (1 - keep[:, None, None].float()) * -1e4) @ v


def on_three_axes(self, q, k, v, keep):
    batch, heads, length, _ = q.shape
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)).view(batch, heads, length, length)
    scores.masked_fill_(~keep[:, None, None].expand(-1, 1, length, -1), -1e9)
    return torch.bmm(scores.view(-1, length, length).float().softmax(-1).type_as(v), v.flatten(0, 1))


def by_einsum_in_a_window(self, q, k, v, keep):
    positions = torch.arange(q.shape[2])
    is_near = (positions[:, None] - positions[None]).abs() <= 5
    scores = torch.einsum("ibnd,jbnd->bnij", q.permute(2, 0, 1, 3), k.permute(2, 0, 1, 3)) * self.temperature
    return torch.einsum("bnij,bnjd->ibnd", scores.masked_fill(~is_near, -math.inf).softmax(3), v)


def added_triangle(self, q, k, v, keep):
    mask = torch.full((q.shape[2], q.shape[2]), -math.inf).triu(1)
    return (5 * torch.tanh(q @ k.mT / 5) + mask).softmax(-1) @ v


def two_fills(self, q, k, v, keep):
    scores = (q @ k.mT).masked_fill(future(q), -math.inf).masked_fill(~keep[:, None, None], -5.0)
    return scores.softmax(-1) @ v


def with_its_weights(self, q, k, v, keep):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights.square().sum(-1)


def squared_weights(self, q, k, v, keep):
    return (q @ k.mT).softmax(-1).square() @ v


def example(rng, length):
    keep = np.arange(length)[None] >= np.array([[0], [9]])
    return normal(rng, 2, 3, length, 4), normal(rng, 2, 3, length, 4), normal(rng, 2, 3, length, 5), keep


def build(code):
    return zoo.Function(code, softmax=torch.nn.Softmax(-1), temperature=torch.nn.Parameter(torch.full((3, 1, 1), 0.7)))


@pytest.mark.parametrize("form", ["traced", pytest.param("exported", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "code", [filled_then_added, on_three_axes, by_einsum_in_a_window, added_triangle, two_fills, with_its_weights]
)
def test_gives_pytorchs_results_without_building_the_scores(rng, code, form):
    source = build(code)
    model, inputs = convert(source, example(rng, 12), form), example(rng, LENGTH)
    # Beside a mask of -1e4, float32 rounds a score to 1e-3, on both sides.
    assert_learns_alike(source, model, *inputs, steps=1, tolerance=2e-3 if code is filled_then_added else 1e-5)
    # A jaxpr keeps dead code, so it shows all that a call outside `jit` would build.
    program = str(jax.make_jaxpr(model)(*example(rng, 600)))
    assert ("600,600]" in program) == (code in (two_fills, with_its_weights))


def finite_mask_beside_causal(self, q, k, v, keep):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, future(q).T * -1.0, is_causal=True)


def written_through_a_view(self, q, k, v, keep):
    both = torch.zeros(2, *q.shape[:3], LENGTH)
    return both[0].add_(q @ k.mT).softmax(-1) @ v + both.mean()


def mask_from_a_long_loop(self, q, k, v, keep):
    mask = torch.zeros(LENGTH, LENGTH)
    for key in range(LENGTH):
        mask = mask.masked_fill(torch.arange(LENGTH) == key, key / LENGTH**2)
    return mask @ v


@pytest.mark.parametrize("code", [finite_mask_beside_causal, written_through_a_view, mask_from_a_long_loop])
def test_deferring_changes_no_result(rng, code):
    if code is finite_mask_beside_causal and torch.__version__ >= "2.14":
        pytest.skip("PyTorch refuses a mask beside `is_causal`")
    source, inputs = build(code), example(rng, LENGTH)
    inputs = (*inputs[:2], inputs[1], inputs[3])  # PyTorch takes a mask beside `is_causal` only for equal widths
    assert_same(source, convert(source, inputs, "traced"), *inputs)


def test_symbolic_sizes_and_forward_mode_still_work(rng):
    source = zoo.Function(lambda self, x: (x @ x.mT * 0.3).softmax(-1) @ x)
    model, x = convert(source, [normal(rng, 2, 2, 5, 4)], "traced", implementation="xla"), normal(rng, 2, 2, 300, 4)
    expected = torch.func.jvp(source, (torch.tensor(x),), (torch.tensor(x),))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2, t, 4"), x.dtype)
    assert_close(jax.export.export(jax.jit(lambda x: model(x)))(symbolic).call(x), expected[0])
    assert_close(jax.jit(lambda x: jax.jvp(model, (x,), (x,)))(x), expected)


def test_inspect_says_how_far_each_call_is_fused(rng, tmp_path):
    def both(self, *inputs):
        return self.capped(*inputs), self.squared(*inputs)

    source = zoo.Function(both, capped=build(added_triangle), squared=build(squared_weights))
    save_model(convert(source, example(rng, 12), "traced"), tmp_path)
    report = CliRunner().invoke(app, ["inspect", str(tmp_path)]).stdout
    assert "- capped: uses the fused kernel, but is not a MultiHeadAttention, because it has more than" in report
    assert "- squared: not fused, because the weights are changed between" in report


def through_modules(self, q, k, v, keep):
    weights = self.drop(self.softmax(self.product(q, k.mT) / 2))
    return weights @ v, weights


def with_modules(rng):
    product = zoo.Function(lambda self, x, y: x @ y)
    source = zoo.Function(through_modules, softmax=torch.nn.Softmax(-1), drop=torch.nn.Dropout(0.5), product=product)
    return convert(source.eval(), example(rng, 12), "traced"), example(rng, 16)


def test_returned_weights_have_the_kernels_dropout_mask_at_the_rate_that_is_set(rng):
    model, inputs = with_modules(rng)
    model.train()
    for rate in (0.5, 0.1):
        model.drop.rate = rate
        output, weights = nnx.jit(lambda model: model(*inputs))(model)
        assert_close(output, weights @ inputs[2])
        assert abs((weights == 0).mean() - rate) < 0.05


@pytest.mark.parametrize("name", ["softmax", "drop", "product"])
def test_a_module_inside_attention_can_be_replaced(rng, name):
    model, (q, k, v, keep) = with_modules(rng)
    steps = {"softmax": jax.nn.softmax, "drop": lambda x: x, "product": lambda x, y: x @ y}
    steps[name] = (lambda x, y: -x @ y) if name == "product" else jax.nn.sigmoid
    setattr(model, name, steps[name])
    weights = steps["drop"](steps["softmax"](steps["product"](q, k.mT) / 2))
    assert_close(jax.jit(lambda: model(q, k, v, keep))(), (weights @ v, weights))
