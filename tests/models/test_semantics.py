"""Where PyTorch's tensors do more than JAX's arrays, a converted model gives PyTorch's result or refuses."""

import io

import jax
import numpy as np
import pytest
from capturing import assert_learns_alike, assert_same, convert, tensors
from flax import nnx
from parity import assert_close, normal, to_numpy

from converters import ConversionError, load_model, register_operator
from converters.ops.registry import OPERATORS

torch = pytest.importorskip("torch")
zoo = pytest.importorskip("zoo", exc_type=ModuleNotFoundError)


def through_a_slice(self, x):
    y = x * 2
    y[:, 1:3] += x[:, :2]
    y[0, -1] = 5
    return y


def seen_by_an_older_view(self, x):
    y = x.clone()
    column, turned = y[:, 0], y.t()
    y.mul_(3).relu_()
    return column + 0, turned + 0


def through_chunks(self, x):
    y = x + 1
    y.view(-1)[::3].zero_()
    with torch.no_grad():
        y.t().chunk(2)[1].add_(1)
    return y * x


def by_mask_and_index(self, x):
    y = x.exp() + 1
    y[y > 2] = 0
    y[torch.tensor([0, 2])] *= 2
    return y.unsqueeze_(0)


def without_gradients(self, x):
    with torch.no_grad():
        scale = x.abs().sum()
    return x * scale + x.detach() ** 2


@pytest.mark.parametrize("form", ["traced", "exported"])
@pytest.mark.parametrize("function", [through_a_slice, seen_by_an_older_view, by_mask_and_index])
def test_writes_reach_every_view(rng, function, form):
    source, x = zoo.Function(function), normal(rng, 3, 4)
    assert_learns_alike(source, convert(source, [x], form), x, steps=1)


@pytest.mark.parametrize("function", [through_chunks, without_gradients])
def test_an_export_keeps_no_grad(rng, function):
    source, x = zoo.Function(function), normal(rng, 3, 4)
    assert_learns_alike(source, convert(source, [x], "exported"), x, steps=1)


@pytest.mark.parametrize("form", ["traced", "exported", "decomposed"])
def test_a_buffer_that_is_written_to_keeps_its_value(rng, form):
    source, x = zoo.Function(lambda self, x: self.total.add_(x.sum(0)) * x), normal(rng, 3, 4)
    source.register_buffer("total", torch.zeros(4))
    model = convert(source, [x], form)
    source.total.copy_(torch.tensor(np.array(model.total[...])))
    for _ in range(2):
        assert_same(source, model, x)


def test_large_integers_are_refused_or_exact():
    source, ids = zoo.Function(lambda self, x: x + self.offset, offset=torch.full([40], 2**40)), np.arange(40)
    with pytest.raises(ConversionError, match=r"1099511627776.*jax_enable_x64"):
        convert(source, [ids], "traced")
    with jax.enable_x64():
        assert convert(source, [ids], "traced")(ids)[3] == 2**40 + 3
    with pytest.raises(ConversionError, match="jax_enable_x64"):
        convert(zoo.Function(lambda self, x: x + 1), [ids], "traced")(ids + 2**40)
    for form in ("traced", "exported"):
        with pytest.raises(ConversionError, match="jax_enable_x64"):
            convert(zoo.Function(lambda self, x: x * 2**40), [ids], form)(ids)


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_one_error_lists_what_is_unsupported(rng, monkeypatch, form):
    first, second = (
        zoo.Function(lambda self, x, f=f: f(x)) for f in (torch.special.spherical_bessel_j0, torch.special.i0e)
    )
    source, x = torch.nn.Sequential(first, torch.nn.ReLU(), second), normal(rng, 3, 3)
    with pytest.raises(ConversionError, match=r"special_spherical_bessel_j0, in 0\n  special_i0e, in 2\n.*register_"):
        convert(source, [x], form)
    for name, function in [
        ("special_spherical_bessel_j0", lambda x: jax.numpy.sin(x) / x),
        ("special_i0e", jax.scipy.special.i0e),
    ]:
        monkeypatch.setitem(OPERATORS, name, None)  # so that it is forgotten afterwards
        register_operator(f"aten::{name}")(function)
    assert_same(source, convert(source, [x], form), x)


def test_nested_inputs_and_outputs(rng):
    def inputs(rows):
        return {"x": normal(rng, rows, 4), "rest": [normal(rng, rows, 4)]}, normal(rng, 4)

    (batch, shift), source = inputs(2), zoo.Nested()
    model = load_model(source, batch, 3.0, example_kwargs={"shift": shift})
    batch, shift = inputs(5)
    ours, theirs = model(batch, 3.0, shift=shift), source(*tensors([batch]), 3.0, shift=torch.tensor(shift))
    assert ours["nothing"] is None
    assert_close([ours["pair"].total, ours["pair"].parts], jax.tree.map(to_numpy, theirs["pair"]))
    with pytest.raises(ConversionError, match=r"`scale` fixed at 3\.0, but got 2\.0"):
        model(batch, 2.0, shift=shift)
    with pytest.raises(ConversionError, match=r"batch\['rest'\]\[0\]\.shape\[0\]` equal to"):
        model(batch | {"rest": [shift[None]]}, shift=shift)


def test_a_live_module_captured_with_a_batch_of_one_takes_any(rng):
    source = zoo.ConvNet().eval()
    assert_same(source, load_model(source, normal(rng, 1, 3, 12, 9)), normal(rng, 4, 3, 12, 9))


@pytest.mark.slow
def test_a_batch_of_one_is_free_in_attention_and_on_the_second_axis(rng):
    source = zoo.Encoder().eval()
    model = load_model(source, normal(rng, 1, 5, 8), np.zeros((1, 5), bool))
    for shape in [(3, 7), (1, 1)]:
        assert_same(source, model, normal(rng, *shape, 8), np.zeros(shape, bool))
    source = torch.nn.GRU(3, 4)
    assert_same(source, load_model(source, normal(rng, 5, 1, 3)), normal(rng, 7, 2, 3))


def test_a_model_that_treats_a_batch_of_one_apart_is_right_for_it(rng):
    source, x = zoo.Function(lambda self, x: x * (2 if x.shape[0] == 1 else 3)), normal(rng, 1, 4)
    assert_same(source, load_model(source, x), x)


def test_an_export_refuses_sizes_that_would_take_another_branch(rng):
    source = zoo.Function(lambda self, x: x * (2 if x.shape[0] > 4 else 3) + (x.shape[1] % 2 == 0 and 1))
    model = convert(source, [normal(rng, 6, 4)], "exported")
    assert_same(source, model, normal(rng, 9, 6))
    with pytest.raises(ConversionError, match="from 5 up, but got 3"):
        model(normal(rng, 3, 4))
    with pytest.raises(ConversionError, match="% 2"):
        model(normal(rng, 6, 5))


def test_a_branch_on_the_data(rng):
    def choose(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.up(x).sin(), lambda x: x.cos() * 2, [x])

    source, x = zoo.Function(choose, up=torch.nn.Linear(4, 4)), np.abs(normal(rng, 3, 4))
    program = torch.export.export(source, tensors([x]))
    model = load_model(program)
    for each in (x, -x):
        assert_same(program.module(), model, each)
    assert nnx.grad(lambda model, x: model(x).sum())(model, x)["up"]["kernel"][...].any()


def test_live_modules_that_cannot_be_captured_give_the_cause(rng):
    source = torch.nn.Sequential(zoo.Function(lambda self, x: x if x.sum() > 0 else -x))
    with pytest.raises(ConversionError, match=r"in `0` it branches on a tensor's value.*x.sum.*\n.*load_weights"):
        convert(source, [normal(rng, 2, 3)], "live")
    with pytest.raises(ConversionError, match="needs example inputs"):
        load_model(torch.nn.Linear(3, 4))
    with pytest.raises(ConversionError, match="state dict, use `load_weights`"):
        load_model(source.state_dict())


def test_a_live_script_needs_no_inputs(rng):
    torch.jit.save(source := torch.jit.script(torch.nn.Linear(3, 4)), io.BytesIO())
    assert_same(source, load_model(source), normal(rng, 2, 3))


def test_a_supported_operator_is_not_replaced(rng):
    with pytest.warns(UserWarning, match="supported already"):
        register_operator("aten::relu")(lambda x: x)
    assert_same(torch.relu, convert(torch.nn.ReLU(), [x := normal(rng, 9)], "traced"), x)


class TimesComplex(torch.nn.Module):
    def forward(self, x):
        return torch.view_as_real(x * (1.5 - 2j) + (-0.5 + 1j))


@pytest.mark.parametrize("form", ["scripted", "exported"])
def test_complex_literals(rng, form):
    assert_same(TimesComplex(), convert(TimesComplex(), [x := normal(rng, 3)], form), x)
