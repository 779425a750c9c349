"""Every dense operator against the installed Paddle, in each dialect that has it."""

import pytest
from paddle_checks import assert_matches, run
from paddle_writer import write

from converters import load_model

pytest.importorskip("paddle")

from paddle_operators import BOTH, ONLY_DESC

CASES = [(name, "pir") for name in BOTH] + [(name, "desc") for name in BOTH | ONLY_DESC]


@pytest.mark.parametrize(("name", "dialect"), CASES)
def test_operators(paddle, tmp_path, name, dialect):
    build, *inputs = (BOTH | ONLY_DESC)[name]
    expected = write(build, inputs, tmp_path / "model", dialect)
    assert (tmp_path / {"pir": "model.json", "desc": "model.pdmodel"}[dialect]).exists()
    assert_matches(run(load_model(tmp_path / "model"), *inputs), expected, rtol=1e-6)
