"""A seeded part of PyTorch's own samples. `python tests/ops/op_db.py` checks them all."""

import json
import random
from pathlib import Path

import pytest

from converters.ops.registry import OPERATORS

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")  # the samples call deprecated functions on purpose

RESULTS = json.loads(Path(__file__).with_name("op_db.json").read_text())
SUPPORTED = [
    name for name, counts in RESULTS.items() if "equal" in counts and counts.keys().isdisjoint({"refused", "wrong"})
]
SHUFFLED = random.Random(0).sample(SUPPORTED, len(SUPPORTED))

MAPPED_BY_THE_FRONT_END = {"sym_size", "sym_numel", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"}


@pytest.fixture(scope="module")
def op_db():
    return pytest.importorskip("op_db", exc_type=ModuleNotFoundError)


def assert_none_differs(op_db, names, samples, form, folder):
    """The samples of several entries share a model, since compiling is most of the time."""
    calls = [call for name in names for call in op_db.calls_of(op_db.ENTRIES[name], samples).values()]
    outcomes = op_db.check(calls, folder, form)
    pairs = zip(calls, outcomes, strict=True)
    assert [(call.entry.full_name, found.detail) for call, found in pairs if found.status in ("wrong", "refused")] == []
    assert any(found.status == "equal" for found in outcomes)


@pytest.mark.parametrize("start", range(0, 48, 8))
def test_some_entries(op_db, tmp_path, start):
    assert_none_differs(op_db, SHUFFLED[start : start + 8], 1, "traced", tmp_path)


@pytest.mark.slow
def test_decomposed_programs(op_db, tmp_path):
    assert_none_differs(op_db, ["nn.functional.rrelu", "nn.functional.embedding_bag"], 2, "decomposed", tmp_path)


def test_the_stored_results_cover_every_entry(op_db):
    assert RESULTS.keys() == op_db.ENTRIES.keys()


def test_a_wrong_gradient_is_noticed(op_db, tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "clone", OPERATORS["detach_copy"])
    calls = op_db.calls_of(op_db.ENTRIES["sin"], 1)
    [outcome] = op_db.check(list(calls.values()), tmp_path)
    assert outcome.status == "wrong"
    assert "gradient 0" in outcome.detail


def test_every_forward_operator_of_core_aten_is_supported():
    from converters.model.runtime.dispatch import is_supported

    core = set()
    for qualified in torch._C._dispatch_get_all_op_names():
        library, _, overloaded = qualified.partition("::")
        name, _, overload = overloaded.partition(".")
        if library == "aten" and torch.Tag.core in getattr(getattr(torch.ops.aten, name), overload or "default").tags:
            core.add(name)
    forward = {name for name in core if not name.endswith("_backward")}
    assert len(forward) > 150
    assert {name for name in forward if not is_supported(name)} == MAPPED_BY_THE_FRONT_END
