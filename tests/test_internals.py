"""The seams that other features build on: an operator's facts, and who is blamed for a failure."""

import importlib
import re
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import stored
from flax import nnx
from parity import DATA, assert_close, normal

import converters
from converters import ConversionError, int8_scales, load_model
from converters.model.interface import PRIVATE_NAMES
from converters.ops.facts import outputs_on_axis
from converters.ops.registry import OPERATORS, operator
from converters.saving import constructors
from converters.saving.constructors import CONSTRUCTORS
from fusedops import versions
from fusedops.kernels.linear import project


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("traced", "converters.frontends.torch.source.describe"),
        ("exported", "converters.loading.models.run_passes"),
        ("PIR", "converters.frontends.paddle.place"),
        ("ProgramDesc", "converters.loading.models.assemble"),
    ],
)
def test_our_own_failure_is_not_blamed_on_the_file(monkeypatch, kind, step):
    fault = KeyError("planted")

    def fail(*args, **kwargs):
        raise fault

    monkeypatch.setattr(step, fail)
    with pytest.raises(ConversionError, match=r"^fusedops failed while converting .*KeyError: 'planted'") as caught:
        load_model(stored.read(kind)[0])
    assert "damaged" not in str(caught.value)
    assert caught.value.__cause__ is fault


def test_a_constructor_that_fails_is_not_blamed_on_a_saved_model(monkeypatch):
    monkeypatch.setitem(CONSTRUCTORS["nnx.Linear"].keywords, "use_bias", "renamed")
    monkeypatch.setattr(constructors, "_abstract", constructors._abstract.__wrapped__)  # without its cache
    with pytest.raises(ConversionError, match=r"fusedops failed to build its Linear \(TypeError"):
        load_model(DATA / "saved/version-2")


def test_only_the_interface_touches_a_model_s_private_attributes():
    # Watching, ties and namings each keep a record of their own.
    names = "|".join(PRIVATE_NAMES - {"_watcher", "_ties", "_borrows", "_namings"})
    access = re.compile(rf"""(?<!self)\.({names})\b|["']({names})["']""")
    files = Path(converters.__file__).parent.rglob("*.py")
    # The migration has them as the names in an old file.
    assert {path.name for path in files if access.search(path.read_text("utf-8"))} == {"interface.py", "version_1.py"}


def test_an_operator_s_facts_must_name_its_parameters():
    with pytest.raises(TypeError, match="no parameter 'kernel'"):
        operator("misspelt", weights=("kernel",))(lambda x, weight: x)
    assert "misspelt" not in OPERATORS


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_its_facts_are_all_that_an_operator_with_a_weight_needs(torch, monkeypatch, rng):
    """The example in `CONTRIBUTING.md`. The model is frozen, so only the facts can tell what the weight is."""
    page = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8")
    monkeypatch.setitem(OPERATORS, "conv_tbc", None)  # so that it is taken out again
    example = re.search(r"```python notest\n(.*?)```", page, re.DOTALL)[1]
    exec(example, {"operator": operator, "outputs_on_axis": outputs_on_axis, **vars(converters.ops.convolution)})

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = torch.nn.Parameter(torch.randn(2, 3, 4)), torch.nn.Parameter(torch.randn(4))

        def forward(self, x):
            return torch.conv_tbc(x, self.weight, self.bias, 1)

    source, x = Net().eval(), normal(rng, 6, 5, 3)
    model = load_model(torch.jit.freeze(torch.jit.script(source)))
    assert_close(model(x), source(torch.tensor(x)).detach())
    assert sorted(param.shape for param in jax.tree.leaves(nnx.state(model, nnx.Param))) == [(2, 3, 4), (4,)]
    (scale,) = int8_scales(model).values()
    assert_close(scale.values, 1 / source.weight.detach().abs().amax((0, 1)))


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="jaxtyping's import hook does not work there yet")
def test_the_kernels_shapes_are_checked():
    with pytest.raises(TypeError, match="typechecking parameter 'kernel'"):
        project(np.ones((2, 3), np.float32), np.ones((3, 4, 5), np.float32), None)


def test_a_model_that_is_loaded_twice_is_traced_once():
    path, inputs = stored.read("exported")
    chex.clear_trace_counter()
    forward = jax.jit(chex.assert_max_traces(lambda model: model(*inputs), n=1))
    np.testing.assert_array_equal(forward(load_model(path)), forward(load_model(path)))


def test_a_torch_that_is_too_old_is_named(torch, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1"))
    with pytest.raises(ConversionError, match=r"needs torch 2\.8 or later, and this is 2\.7\.1"):
        load_model(torch.nn.Linear(2, 3), torch.ones(4, 2))


def test_a_flax_that_does_not_fit_jax_is_named(monkeypatch):
    def fail(name):
        raise AttributeError("module 'jax.core' has no attribute 'Effect'")

    monkeypatch.setattr(importlib, "import_module", fail)
    with pytest.raises(ImportError, match=r"flax \S+ cannot be imported beside jax \S+ Upgrade flax"):
        versions.check_flax()
