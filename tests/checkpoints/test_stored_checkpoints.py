"""Files that the real frameworks wrote, beside the values that they read back. These need neither installed."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from parity import DATA

from converters import ConversionError, read_checkpoint

FILES = DATA / "files"
FORMATS = {"torch-zip", "torch-legacy", "safetensors", "sharded-index", "paddle-pickle", "paddle-vars"}
EVERY = {path.parent.name: json.loads(path.read_text()) for path in sorted(FILES.glob("*/case.json"))}
CASES = {name: case for name, case in EVERY.items() if case["format"] in FORMATS}
SINGLE_FILES = [name for name, case in CASES.items() if case["format"] not in ("sharded-index", "paddle-vars")]


def entry(name):
    return FILES / name / CASES[name]["entry"]


def test_every_format_has_a_case():
    assert {case["format"] for case in CASES.values()} == FORMATS


@pytest.mark.parametrize("name", CASES)
def test_reads_exactly(name):
    checkpoint, expected = read_checkpoint(entry(name)), np.load(FILES / name / "expected.npz")
    assert checkpoint.format == CASES[name]["format"]
    assert checkpoint.keys() == set(expected)
    for key, value in expected.items():
        assert checkpoint[key].dtype.name == CASES[name]["widened"].get(key, value.dtype.name)
        np.testing.assert_array_equal(checkpoint[key].astype(value.dtype), value, strict=True)


@pytest.mark.parametrize("name", SINGLE_FILES)
def test_the_format_is_told_by_content(tmp_path, name):
    assert read_checkpoint(shutil.copy(entry(name), tmp_path / "weights.json")).format == CASES[name]["format"]
    assert read_checkpoint(tmp_path).format == CASES[name]["format"]


@pytest.mark.parametrize("name", SINGLE_FILES)
def test_a_file_cut_anywhere_is_refused(tmp_path, rng, name):
    data, path = entry(name).read_bytes(), tmp_path / "cut.bin"
    for length in [1, 9, len(data) - 1, *rng.integers(len(data), size=30)]:
        path.write_bytes(data[:length])
        with pytest.raises(ConversionError, match=r"Cannot read .*cut\.bin"):
            read_checkpoint(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SINGLE_FILES)
def test_a_changed_byte_raises_nothing_but_conversion_errors(tmp_path, rng, name):
    data, path, refusals = entry(name).read_bytes(), tmp_path / "damaged.bin", 0
    for place in rng.integers(min(len(data), 2000), size=40):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << rng.integers(8)]) + data[place + 1 :])
        try:
            assert all(tensor.dtype != object for tensor in read_checkpoint(path).values())
        except ConversionError:
            refusals += 1
    assert refusals


def test_reading_imports_no_framework():
    script = "import converters, sys; [*map(converters.read_checkpoint, sys.argv[1:])]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, *map(entry, CASES)], text=True).split()
    assert not {"torch", "paddle", "jax"} & set(modules)
