"""The passes leave graphs pure and small, and change no result by that."""

import random

import jax
import numpy as np
import pytest
from capturing import assert_learns_alike, assert_same, convert, expected
from flax import nnx
from parity import assert_close, normal

from converters.model.interface import graphs_of
from converters.passes.normal.kinds import writes

torch = pytest.importorskip("torch")
zoo = pytest.importorskip("zoo", exc_type=ModuleNotFoundError)
nn = torch.nn


def nodes_of(model):
    return [node for _, module in nnx.iter_modules(model) for g in graphs_of(module).values() for node in g.walk()]


def is_pure(model):
    return not any(map(writes, nodes_of(model)))


def through_views(self, x):
    y = x * 2
    row, turned = y[1], y.permute(2, 0, 1)
    y[:, 1:3] += x[:, :2]
    turned[0].mul_(-3)
    y.view(6, 4)[::2] = 3
    return y.unsqueeze(0), row * 1.5, turned + 1


def through_a_reshape(self, x):
    return (x.transpose(0, 1) * 2).flatten(1).relu_().unsqueeze_(0)


def through_modules(self, x):
    y = self.linear(x)
    before = y[0]
    self.relu(y)
    y += x
    return self.first_step(y.exp()), before


def seen_by_the_caller(self, x):
    y = x.sin()
    return self.first_step(y) + y


def in_a_list(self, x):
    y = x.cos()
    first, second = y.chunk(2)
    y.mul_(3)
    return first + second


def build(code):
    first_step = nn.Sequential(nn.LeakyReLU(0.2, inplace=True), nn.Linear(4, 4))
    return zoo.Function(code, linear=nn.Linear(4, 4), relu=nn.ReLU(inplace=True), first_step=first_step)


@pytest.mark.parametrize("form", ["traced", "live"])
@pytest.mark.parametrize("code", [through_views, through_a_reshape, through_modules, seen_by_the_caller, in_a_list])
def test_writes_go_where_that_is_proved(rng, code, form):
    source, x = build(code), normal(rng, 2, 3, 4)
    model = convert(source, [x], form)
    assert_close(model(x), expected(source, x))
    assert is_pure(model) or code in (seen_by_the_caller, in_a_list)


def test_gradients_pass_through_the_pure_form(rng):
    source, x = build(through_views), normal(rng, 2, 3, 4)
    assert_learns_alike(source, convert(source, [x], "traced"), x, steps=1)


def test_a_write_keeps_its_tensors_dtype(rng):
    def code(self, x):
        return x.half().add_(x), x.clone().gt_(0), x.long() + 0.0, (x > 0) + 0

    source, x = zoo.Function(code), normal(rng, 3, 4)
    results = convert(source, [x], "traced")(x)
    assert [y.dtype.name for y in results] == ["float16", "float32", "float32", "int32"]
    assert_close(results[1:], expected(source, x)[1:])


def test_a_write_through_a_view_works_with_symbolic_sizes(rng):
    def code(self, x):
        y = (x * 2).flatten(1).relu_()
        y[:, 2:5] = 7
        return y

    source, x = zoo.Function(code), normal(rng, 5, 3, 4)
    model, spec = convert(source, [x[:2]], "exported"), jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 4"), "f4")
    assert_close(jax.export.export(jax.jit(lambda x: model(x)))(spec).call(x), expected(source, x))


class WithLists(nn.Module):
    def forward(self, x):
        y, shape = x + 1, x.size()
        shape += [1]
        kept = [x] + [y]  # noqa: RUF005, since a script cannot unpack
        for _ in range(2):
            z = y * 2
            z.relu_()
            y.add_(z)
        y.mul_(2)
        return kept[1].view(shape)


def test_a_script_may_hold_a_tensor_in_a_list(rng):
    source, x = torch.jit.script(WithLists()), normal(rng, 3, 4)
    assert_same(source, convert(source, [x], "scripted"), x)


STEPS = [
    lambda x: x[:, 1:] if x.ndim > 1 and x.shape[1] > 1 else x[:],
    lambda x: x[-1] if x.ndim > 1 else x.unsqueeze(0),
    lambda x: x.transpose(0, -1),
    lambda x: x.view(-1) if x.is_contiguous() else x.detach(),
    lambda x: x.chunk(2)[0],
    lambda x: x.float(),
    lambda x: x + 0,
    lambda x: x.sin().clone(),
    lambda x: x.mul_(1.5),
    lambda x: x.add_(x.mean()),
    lambda x: x.copy_(x.cos()),
]


class Program(nn.Module):
    """Random steps on earlier values, of which some run in submodules."""

    def __init__(self, draw, depth):
        super().__init__()
        self.inner = nn.ModuleList(Program(draw, depth - 1) for _ in range(2 * depth))
        self.steps = [*draw.choices(STEPS, k=7), *self.inner]
        draw.shuffle(self.steps)
        self.picks = [draw.randrange(3) for _ in range(len(self.steps) + 2)]

    def forward(self, x):
        values = [x]
        for step, back in zip(self.steps, self.picks, strict=False):
            values.append(step(values[max(-1 - back, -len(values))]))
        return values[-1 - self.picks[-1]].add_(values[-1 - 3 * self.picks[-2]].mean())


@pytest.mark.parametrize("seed", range(12))
def test_random_writes_and_views(rng, seed):
    source, x = zoo.Function(lambda self, x: self.run(x * 1), run=Program(random.Random(seed), 1)), normal(rng, 3, 4, 5)
    assert_close(convert(source, [x], "traced")(x), expected(source, x))


def test_a_sequential_with_in_place_layers_is_a_loop(rng):
    source = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5, inplace=True), nn.ReLU(inplace=True), nn.Linear(4, 3))
    model, x = convert(source.eval(), [normal(rng, 2, 4)], "live"), normal(rng, 5, 4)
    assert is_pure(model)
    assert_same(source[:3], model[:3], x)


class Grouped(nn.Module):
    def forward(self, q, k):
        batch, groups, length, depth = k.shape
        repeated = k[:, :, None].expand(batch, groups, 3, length, depth).reshape(batch, groups * 3, length, depth)
        positions = (torch.arange(length) + 0)[:, None].to("cpu")
        return nn.functional.scaled_dot_product_attention(q[:] + positions, repeated, repeated).contiguous()


def test_idle_steps_and_repeated_heads_go(rng):
    inputs = normal(rng, 2, 6, 5, 4), normal(rng, 2, 2, 5, 4)
    model = convert(source := Grouped(), inputs, "fixed")
    work = [node.op for node in nodes_of(model) if not node.op.startswith("check")]
    assert work == ["arange", "unsqueeze", "add", "scaled_dot_product_attention"]
    assert_same(source, model, *inputs)


def test_equal_blocks_stay_equal_if_one_must_keep_its_write(rng):
    def code(self, x):
        y = x + 1
        return self.second(self.first(y)), y

    first, second = (nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)) for _ in range(2))
    source, x = zoo.Function(code, first=first, second=second), normal(rng, 3, 4)
    model = convert(source, [x], "live")
    assert graphs_of(model.first) == graphs_of(model.second)
    np.testing.assert_allclose(model(x)[1], expected(source, x)[1], rtol=1e-6)
