"""Every operator against Paddle: as PIR from the installed one, and as ProgramDesc that Paddle 2 wrote and ran."""

import pytest
from paddle_checks import DATA, assert_matches, read_case, run
from paddle_writer import write

from converters import load_model

try:
    from paddle_operators import BOTH, ONLY_PIR
except ModuleNotFoundError:
    BOTH = ONLY_PIR = {}


@pytest.mark.parametrize("name", BOTH | ONLY_PIR)
def test_pir(paddle, tmp_path, name):
    build, *inputs = (BOTH | ONLY_PIR)[name]
    expected = write(build, inputs, tmp_path / "model")
    assert_matches(run(load_model(tmp_path / "model.json"), *inputs), expected, rtol=1e-6)


@pytest.mark.parametrize("folder", sorted((DATA / "programdesc").iterdir()), ids=lambda folder: folder.name)
def test_programdesc(folder):
    path, inputs, expected = read_case(folder)
    assert_matches(run(load_model(path), *inputs), expected, rtol=1e-6)
