"""Written source computes and trains as its source does, and stays part of the product."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import stored
from flax import nnx
from parity import assert_close, normal, to_numpy
from typer.testing import CliRunner
from written import write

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


@pytest.mark.parametrize(
    "kind", ["traced", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("exported", "ProgramDesc", "PIR"))]
)
def test_a_model_file(kind, tmp_path):
    path, inputs = stored.read(kind)
    model, call = converters.load_model(path), nnx.jit(lambda model, inputs: model(*inputs))
    assert_close(call(write(model, tmp_path)[0], inputs), call(model, inputs), 1e-4)
