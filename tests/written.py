"""Checks the source that `export_flax` writes."""

import re
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from parity import assert_close, normal

import converters
from fusedops import Ragged

_RUFF = "-m ruff check --isolated --no-cache --select E,F,I,B --line-length=120 model.py"


def write(model, folder):
    """The written model, and its text."""
    converters.export_flax(model, folder)
    result = subprocess.run([sys.executable, *_RUFF.split()], capture_output=True, text=True, cwd=folder)
    assert not result.returncode, result.stdout
    new, text = runpy.run_path(str(folder / "model.py"))["load"](), (folder / "model.py").read_text()
    assert paths(new) == paths(model)
    assert not re.search(r"9223372036854775807|2147483647|dtype=\d", text)
    return new, text


def paths(model):
    return [path for path, _ in nnx.to_flat_state(nnx.state(model))]


def _arrays_in(outputs):
    def without_padding(y):
        return jnp.where(jnp.expand_dims(y.mask, range(2, y.values.ndim)), y.values, 0) if isinstance(y, Ragged) else y

    return list(map(without_padding, jax.tree.leaves(outputs, lambda y: isinstance(y, Ragged))))


def one_step(model, args, kwargs, compiles=True):
    """The outputs, the gradients under a random cotangent, and the buffers afterwards."""

    def loss(model, args, kwargs):
        outputs, rng = _arrays_in(model(*args, **kwargs)), np.random.default_rng(0)
        floats = [y for y in outputs if jnp.issubdtype(jnp.result_type(y), jnp.floating)]
        return sum(((y * normal(rng, *y.shape)).sum() / y.size**0.5 for y in floats if y.size), 0.0), outputs

    step, model = nnx.grad(loss, has_aux=True), nnx.clone(model)
    with jax.numpy_rank_promotion("allow"):
        results = (nnx.jit(step) if compiles else step)(model, args, kwargs)
    return results, nnx.state(model, nnx.Not(nnx.RngState))


def assert_same_as_converted(model, folder, *args, most_lines=None, compiles=True, trains=True, **kwargs):
    """In training, both draw the same random numbers. Returns the written model and its text."""
    new, text = write(model, folder)
    assert most_lines is None or text.count("\n") <= most_lines
    mode = {"deterministic": not trains, "use_running_average": not trains, "raise_if_not_found": False}
    assert_close(*(one_step(nnx.view(each, **mode), args, kwargs, compiles) for each in (new, model)), 1e-4)
    return new, text
