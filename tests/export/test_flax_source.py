"""Written source computes and trains as its source does, and stays part of the product."""

import copy
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
from capturing import assert_same, convert, expected
from flax import nnx
from parity import assert_close, normal, to_numpy
from typer.testing import CliRunner
from written import assert_same_as_converted, write

import converters
from converters import ConversionError, functional
from converters.cli import app
from converters.ops.registry import OPERATORS

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(0.2)

    def forward(self, x):
        return x + self.drop(self.norm(self.conv(x)).relu())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(3)), nn.Linear(4, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(nn.functional.dropout(x.mean((2, 3)), 0.1, self.training))


@pytest.fixture(scope="module")
def network():
    source, x = Network().eval(), normal(np.random.default_rng(0), 3, 4, 5, 6)
    return source, converters.load_model(source, x), x


def test_it_trains_as_the_source_does(network, tmp_path):
    source, model, x = network
    new, text = write(model, tmp_path)
    assert text.count("\nclass ") == 2
    assert "for block in self.blocks:" in text
    report = converters.verify(source, x, model=new, train=True)
    assert report.ok, report


def test_lora_and_the_exports_take_it(network, tmp_path):
    pytest.importorskip("onnxruntime")
    source, model, x = network
    new, _ = write(model, tmp_path)
    converters.export_onnx(new, tmp_path / "model.onnx", x, check=True)
    converters.add_lora(new, rank=2, targets="head", rngs=nnx.Rngs(0))
    assert jax.tree.leaves(nnx.state(new, nnx.LoRAParam))
    back = converters.export_weights(new, "torch")
    assert_close(dict(back), {name: to_numpy(tensor) for name, tensor in source.state_dict().items()})


def test_an_edited_file_is_not_overwritten(network, tmp_path):
    _, model, _ = network
    converters.export_flax(model, tmp_path)
    converters.export_flax(model, tmp_path)
    edited = (tmp_path / "model.py").read_text() + "# mine\n"
    (tmp_path / "model.py").write_text(edited)
    with pytest.raises(ConversionError, match="has been edited"):
        converters.export_flax(model, tmp_path)
    assert (tmp_path / "model.py").read_text() == edited


@pytest.mark.slow
def test_the_command_writes_what_runs_without_the_executor(network, tmp_path):
    _, model, _ = network
    converters.save_model(model, tmp_path / "saved")
    result = CliRunner().invoke(app, ["export", str(tmp_path / "saved"), str(tmp_path / "mine"), "--format", "flax"])
    assert result.exit_code == 0, result.output
    script = f"""
import runpy, sys, jax
jax.eval_shape(runpy.run_path({str(tmp_path / "mine/model.py")!r})["load"](), jax.numpy.ones((1, 4, 3, 3)))
assert not sys.modules.keys() & {{"torch", "paddle", "converters.model.runtime.executor"}}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_helper_hides_an_operator():
    assert not vars(functional).keys() & map(functional.public_name, OPERATORS)


def test_a_notebook_highlights_it(network):
    pytest.importorskip("pygments")
    assert "<span" in converters.flax_source(network[1].blocks[0])._repr_html_()


def test_names_never_become_code(rng, tmp_path):
    names = ["class", "a b", "x'); raise SystemExit #", 'y"""\nimport os']

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            for name in names:
                self.add_module(name, nn.Linear(3, 3))

        def forward(self, jnp):
            return sum(getattr(self, name)(jnp).tanh() for name in names)

    Odd.__name__ = "A:\n raise SystemExit"
    source, x = Odd(), normal(rng, 2, 3)
    new, _ = write(converters.load_model(source, x), tmp_path)
    assert_close(new(x), to_numpy(source(torch.tensor(x))))


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, x):
        while x.abs().max() > 1:
            x = x / 2
        if x.sum() > 0:
            return self.fc(x)
        return x.cos()


def test_loops_and_branches_on_values_compile(tmp_path):
    source = Halving()
    new, _ = write(converters.load_model(torch.jit.script(source)), tmp_path)
    for x in (np.full((2, 3), value, np.float32) for value in (9, -3)):
        assert_close(nnx.jit(lambda model, x: model(x))(new, x), to_numpy(source(torch.tensor(x))))


class Frozen(Halving):
    def forward(self, x, steps: int = 2):
        with torch.no_grad():
            scale = self.fc(x)[:, : steps - 1]
        return self.fc(x) * scale


def test_a_script_keeps_its_no_grad(rng, tmp_path):
    source, x = torch.jit.script(Frozen()), normal(rng, 2, 3)
    report = converters.verify(source, x, model=write(converters.load_model(source), tmp_path)[0], train=True)
    assert report.ok, report


def test_a_custom_gradient_is_kept(rng, tmp_path):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return -grad * ctx.saved_tensors[0]

    class Reversing(Halving):
        def forward(self, x):
            return Reverse.apply(self.fc(x))

    source, x = Reversing(), normal(rng, 2, 3)
    report = converters.verify(source, x, model=write(converters.load_model(source, x), tmp_path)[0], train=True)
    assert report.ok, report


def test_what_cannot_be_written_is_named(network, tmp_path):
    model = nnx.clone(network[1])
    model.blocks[1].drop = lambda x: x
    with pytest.raises(ConversionError, match=r"blocks\.1"):
        converters.export_flax(model, tmp_path / "mine")
    assert not (tmp_path / "mine").exists()


class FillsRows(Halving):
    def forward(self, x):
        rows, h = torch.zeros_like(x), x[0]
        for step in range(x.size(0)):
            h = self.fc(h + x[step]).tanh()
            rows[step] = h
        return rows


class KeepsAnAverage(Halving):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.ones(3))

    def forward(self, x):
        before = self.average.clone()
        with torch.no_grad():
            self.average.mul_(0.5).add_(self.fc(x).mean(0))
            self.fc.weight.clamp_(-0.2, 0.2)
        return self.fc(x) * before + self.average


class SkipsAroundAnActivation(Halving):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.LeakyReLU(0.2, inplace=True), nn.Linear(3, 3))

    def forward(self, x):
        x = self.fc(x)
        return torch.cat([self.inner(x), x])


class Windows(Halving):
    def forward(self, x):
        y = self.fc(x)
        return y.as_strided((y.size(0) - 1, 2, 3), (y.stride(0), y.stride(0), 1))


@pytest.mark.parametrize(
    ("make", "form"),
    [(FillsRows, "scripted"), (KeepsAnAverage, "live"), (SkipsAroundAnActivation, "live"), (Windows, "scripted")],
)
def test_writes_in_place_and_strides(make, form, rng, tmp_path):
    if make is KeepsAnAverage and torch.__version__ < "2.9":
        pytest.skip("its `torch.export` cannot capture a write to a parameter")
    source = make()
    new, _ = write(convert(copy.deepcopy(source), [normal(rng, 2, 3)], form), tmp_path)
    report = converters.verify(source, normal(rng, 4, 3), model=new, train=True)
    assert report.ok, report


def test_a_write_that_another_name_would_see_is_refused():
    class Listed(Halving):
        def forward(self, x):
            y = self.fc(x)
            kept = [x] + [y]  # noqa: RUF005
            for _ in range(2):
                y.add_(1)
            return kept[1]

    with pytest.raises(ConversionError, match="`add_` has changed through another name"):
        converters.flax_source(converters.load_model(torch.jit.script(Listed())))


class Packs(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.rnn, self.pool = nn.GRU(3, 4, batch_first=True), pool

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.pool(nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0], 1)


@pytest.mark.slow
def test_packed_sequences(rng, tmp_path):
    example, inputs = (normal(rng, 2, 4, 3), np.array([2, 4])), (normal(rng, 3, 6, 3), np.array([2, 5, 3]))
    source = Packs(torch.sum)
    new, _ = assert_same_as_converted(convert(source, example, "live"), tmp_path / "sum", *inputs)
    assert_same(source, new, *inputs)

    source = Packs(torch.mean)
    new, _ = write(convert(source, example, "live"), tmp_path / "mean")
    assert_close(new(*inputs), expected(source, *inputs))
    with pytest.raises(ConversionError, match="cannot trim its result"):
        nnx.jit(lambda model, inputs: model(*inputs))(new, inputs)


def test_quantised_layers(network, tmp_path):
    _, model, x = network
    quantized = converters.quantize(model, [x])
    new, text = write(quantized, tmp_path)
    assert "rounded(" in text
    assert_close(*(nnx.jit(lambda model: model(x))(each) for each in (new, quantized)))


class Attends(nn.Module):
    """One class for attention to its own tokens, with or without a gate, and to others."""

    def __init__(self, heads, has_gate):
        super().__init__()
        self.heads, self.gate = heads, nn.Linear(6, 6) if has_gate else None
        self.q, self.k, self.v = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, memory=None):
        memory = x if memory is None else memory
        parts = self.q(x), self.k(memory), self.v(memory)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        y = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return y if self.gate is None else y * self.gate(x).sigmoid()


class Decodes(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.gated, self.cross = Attends(2, False), Attends(3, True), Attends(2, False)

    def forward(self, x, memory):
        return self.cross(self.gated(self.own(x)), memory)[:, 0]


@pytest.fixture(scope="module")
def decoder():
    source, rng = Decodes(), np.random.default_rng(0)
    return source, converters.load_model(source, normal(rng, 2, 3, 6), normal(rng, 2, 4, 6))


def test_modules_of_a_class_share_their_common_steps(decoder, rng, tmp_path):
    source, model = decoder
    new, text = write(model, tmp_path)
    assert text.count("\nclass ") == 2
    assert text.count("dot_product_attention(") == text.count("self.k(") == 1
    report = converters.verify(source, normal(rng, 3, 5, 6), normal(rng, 3, 7, 6), model=new, train=True)
    assert report.ok, report


@pytest.mark.parametrize("keep", ["self.sow(nnx.Intermediate, 'seen', x)", "self.seen = nnx.Intermediate((x,))"])
def test_what_an_edit_records_leaves_the_compiled_call(keep, decoder, rng):
    text = converters.flax_source(decoder[1])
    assert "@skip_unused_rows" in text
    exec(text.replace("(self, x, memory):\n", f"(self, x, memory):\n        {keep}\n"), namespace := {})
    new, inputs = namespace["Decodes"](rngs=nnx.Rngs(0)), (normal(rng, 3, 5, 6), normal(rng, 3, 7, 6))
    if "sow" in keep:
        seen = nnx.jit(lambda model: nnx.capture(model, nnx.Intermediate)(*inputs)[1])(new)["seen"]
    else:
        nnx.jit(lambda model: model(*inputs))(new)
        seen = new.seen
    assert_close(seen.get_value(), inputs[0])


def test_a_scripts_strings_and_variables(rng, tmp_path):
    class Complains(Halving):
        def forward(self, x, mode: str = "a'\"\n{0.__class__}"):
            if x.size(1) != 3 or mode == "'); import os #":
                raise ValueError("{0.__class__} {}'\n".format(x.size(1)))  # noqa: F525
            squashed = self.fc(x).tanh()
            return squashed * squashed

    source, x = torch.jit.script(Complains()), normal(rng, 2, 3)
    new, text = write(converters.load_model(source), tmp_path)
    assert "squashed * squashed" in text
    assert_same(source, new, x)
    with pytest.raises(ValueError, match=r"^\{0.__class__\} 4'"):
        new(normal(rng, 2, 4))


@pytest.mark.parametrize("select", [lambda y: y[y[:, 0] > 0], lambda y: y.masked_select(y > 0)])
def test_a_selection_is_written_with_a_warning(select, rng, tmp_path):
    class Selects(Halving):
        def forward(self, x):
            return select(self.fc(x)).sum()

    source, x = Selects(), normal(rng, 6, 3)
    model = converters.load_model(source, x)
    with pytest.warns(converters.ConversionWarning, match="Selects.* selects by a mask") as caught:
        converters.export_flax(model, tmp_path)
    assert caught[0].filename == __file__
    assert_close(runpy.run_path(tmp_path / "model.py")["load"]()(x), expected(source, x))
