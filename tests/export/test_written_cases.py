"""Each stored program, written as source, has the outputs and the gradients of its converted model."""

import jax
import numpy as np
import pytest
import stored
from flax import nnx
from parity import DATA, assert_close
from written import assert_same_as_converted, write

from converters import ConversionError, load_model

FOLDERS = "files/*_jit_* files/*_fluid_[bc]* files/torch_torchscript files/torch_export_pt2 fused-rnn/* mmdnn/* pnnx/* "
FOLDERS += "programdesc/* scales/* sized-by-values/*"
NAMES = [str(path.relative_to(DATA)) for each in FOLDERS.split() for path in sorted(DATA.glob(each)) if path.is_dir()]
QUICK = {"files/torch_torchscript", "files/paddle3_jit_transformer", "lstm_cell"}
UNBOUNDED = {"halves", "decodes", "normalizes"}
"""Their loops have no gradient in reverse mode."""


def cases(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]


def at_other_sizes(model, inputs):
    """With more rows and fewer steps, as far as the model takes those."""
    for axis, change in ((0, lambda x: np.concatenate([x, x[:1]])), (1, lambda x: x[:, :-1])):
        is_free = [isinstance(x, np.ndarray) and x.ndim > axis and x.shape[axis] > 1 + axis for x in inputs]
        changed = [change(x) if flag else x for x, flag in zip(inputs, is_free, strict=True)]
        try:
            jax.eval_shape(model, *changed)
        except (ConversionError, TypeError, ValueError):
            continue
        inputs = changed
    return inputs


@pytest.mark.parametrize("name", cases(NAMES))
def test_a_stored_program(name, tmp_path):
    path, inputs = stored.read(name)
    model, compiles = load_model(path), not name.startswith("sized-by-values")
    # The operators' cases have inputs in their domains.
    inputs = inputs if name.startswith(("programdesc", "sized-by-values")) else at_other_sizes(model, inputs)
    _, text = assert_same_as_converted(model, tmp_path, *inputs, compiles=compiles)
    if name.endswith("jit_transformer"):
        assert text.count("= Block(") == 2


@pytest.mark.parametrize("name", cases(sorted(path.name for path in (DATA / "programdesc-loops").iterdir())))
def test_a_program_with_loops(name, tmp_path):
    folder = DATA / "programdesc-loops" / name
    model, x = load_model(folder), np.load(folder / "io.npz")["1.in"]
    if name in UNBOUNDED:
        assert_close(*(nnx.jit(lambda model: model(x))(each) for each in (write(model, tmp_path)[0], model)))
    else:
        assert_same_as_converted(model, tmp_path, x)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["traced.pt", "scripted.pt", "exported.pt2"])
@pytest.mark.parametrize("case", ["deformable", "regions", "suppression"])
def test_torchvision(case, file, tmp_path):
    with np.load(DATA / "torchvision" / case / "io.npz") as arrays:
        inputs = [array for name, array in arrays.items() if name.startswith("in.")]
    model = load_model(DATA / "torchvision" / case / file)
    assert_same_as_converted(model, tmp_path, *inputs, compiles=case != "suppression")
