"""Checks the source that `export_flax` writes."""

import re
import runpy
import subprocess
import sys

import jax
from flax import nnx
from parity import assert_close

import converters


def write(model, folder):
    """The written model, and its text."""
    converters.export_flax(model, folder)
    check = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--no-cache",
        "--select",
        "E,F,I,B",
        "--line-length=120",
    ]
    result = subprocess.run([*check, folder / "model.py"], capture_output=True, text=True, cwd=folder)
    assert not result.returncode, result.stdout
    new = runpy.run_path(str(folder / "model.py"))["load"]()
    assert paths(new) == paths(model)
    return new, (folder / "model.py").read_text()


def paths(model):
    return [path for path, _ in nnx.to_flat_state(nnx.state(model))]


def assert_same_as_converted(model, inputs, outputs, folder, most_lines=None):
    new, text = write(model, folder)
    assert not re.search(r"9223372036854775807|2147483647", text)
    assert most_lines is None or text.count("\n") <= most_lines
    with jax.numpy_rank_promotion("allow"):
        assert_close(dict(nnx.jit(lambda model, inputs: model(**inputs))(new, inputs)), dict(outputs), 1e-4)
