"""How a live module's inputs, sizes and failures come through its capture."""

import concurrent.futures
import warnings

import numpy as np
import pytest
from capturing import assert_same, convert, strictly, tensors
from parity import assert_close, normal, randomize
from typer.testing import CliRunner

from converters import ConversionError, ConversionWarning, load_model, save_model
from converters.cli import app

torch = pytest.importorskip("torch")
habits = pytest.importorskip("habits", exc_type=ModuleNotFoundError)
zoo = pytest.importorskip("zoo", exc_type=ModuleNotFoundError)
nn = torch.nn


class ManyInputs(nn.Module):
    def forward(self, x, mask=None, types=None, positions=None, **options):
        y = x if mask is None else x * mask
        return y + 2 * types + (1 if options.get("flag") else 0)


def test_positional_inputs_follow_the_signature(rng):
    x, mask, types = (normal(rng, 2, 3) for _ in range(3))
    source = ManyInputs()
    assert_same(source, load_model(source, example_kwargs={"types": types, "x": x, "mask": mask}), x, mask, types)

    model, expected = load_model(source, x, example_kwargs={"types": types}), x + 2 * types
    with strictly():
        assert_close([model(x, None, types), model(x, types=types)], [expected, expected])
    with pytest.raises(TypeError, match=r"positional inputs is `mask`.*by name"):
        model(x, types)


def test_a_keyword_for_kwargs_fixes_no_size(rng):
    x = normal(rng, 2, 3)
    with strictly():
        model = load_model(ManyInputs(), x, x, x, example_kwargs={"flag": True})
    x = normal(rng, 4, 5)
    assert_close(model(x, x, x, flag=True), x * x + 2 * x + 1)


@pytest.mark.parametrize("shapes", [{"x": {0: "batch"}}, [{0: torch.export.Dim("batch")}]], ids=str)
def test_dynamic_shapes_says_which_sizes_vary(rng, shapes):
    source = habits.Factor().eval()
    with strictly():
        model = load_model(source, normal(rng, 1, 3), dynamic_shapes=shapes)
    assert_same(source, model, normal(rng, 5, 3))
    with pytest.raises(ConversionError, match=r"shape\[1\]` fixed at 3"):
        model(normal(rng, 2, 4))
    with pytest.raises(ConversionError, match=r"entry for some of the inputs \['x'\]"):
        load_model(source, normal(rng, 1, 3), dynamic_shapes={"y": {0: "batch"}})


def test_only_a_size_that_the_source_leaves_free_is_warned_of(rng):
    source = zoo.Function(lambda self, x: sum(self.conv(x).unbind(2)), conv=nn.Conv1d(3, 4, 1))
    with pytest.warns(ConversionWarning, match=r"had to fix `\w+.shape\[2\]` at 5, so other"):
        load_model(source, normal(rng, 2, 3, 5))


def test_sizes_whose_formulas_keep_growing_are_fixed(rng):
    def windows(self, x):
        for size in (3, 5, 7, 4, 6, 9, 11, 13):
            x = torch.nn.functional.pad(x, (0, (size - x.shape[1] % size) % size))
        return x

    source = zoo.Function(windows)
    with pytest.warns(ConversionWarning, match=r"shape\[1\]` at 10.*dynamic_shapes"):
        model = load_model(source, normal(rng, 2, 10))
    assert_same(source, model, normal(rng, 3, 10))


def test_a_long_capture_shows_progress(rng, monkeypatch, capsys):
    monkeypatch.setattr("converters.frontends.torch.live.observer._REPORT_EVERY", 0)
    load_model(nn.Sequential(nn.AlphaDropout()), normal(rng, 2))
    assert "Capturing Sequential in training mode, at `0`" in capsys.readouterr().err


def test_numpy_inputs_go_to_the_modules_device(rng):
    from converters.frontends.torch.live.inputs import example_for

    assert example_for(nn.Linear(3, 4, device="meta"), (normal(rng, 2, 3),), {}, None).args[0].is_meta


def test_captures_in_threads_keep_their_results_and_their_warnings(rng):
    sources = [randomize(habits.HABITS[name](), rng) for name in ("frozen", "factor", "numpy", "reversal")]
    x = normal(rng, 2, 5, 6)
    with warnings.catch_warnings(record=True) as caught, concurrent.futures.ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        loading = [pool.submit(load_model, source, x) for source in sources]
        while concurrent.futures.wait(loading, 0.01).not_done:
            np.random.rand()  # as a data loader would
    assert sorted(str(w.message)[:7] for w in caught if w.category is ConversionWarning) == ["`first.", "`inner`"]
    for source, model in zip(sources, loading, strict=True):
        assert_same(source.eval(), model.result(), x)


def test_a_scripted_parametrization_is_refused_at_load():
    source = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)))
    with pytest.raises(ConversionError, match="`0` has a parametrization"):
        convert(source, [], "scripted")


class OnlyFeatures(nn.Module):
    def forward_features(self, x):
        return x * 2


class UsesFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = OnlyFeatures()

    def forward(self, x):
        return self.inner.forward_features(x)


def test_another_method_never_stands_in_for_forward(rng):
    model = convert(UsesFeatures(), [], "scripted")
    with pytest.raises(ConversionError, match=r"no method `forward`. It has \['forward_features'\]"):
        model.inner(normal(rng, 3))


def test_inspect_shows_what_differs_and_what_a_file_cannot_know(rng, tmp_path):
    torch.jit.trace(habits.partly_frozen().eval(), tensors([normal(rng, 2, 5, 6)])).save(tmp_path / "model.pt")
    with pytest.warns(ConversionWarning):
        save_model(load_model(tmp_path / "model.pt"), tmp_path / "saved")
    for name in ("model.pt", "saved"):
        *_, caveat, note = CliRunner().invoke(app, ["inspect", str(tmp_path / name)]).stdout.splitlines()
        assert caveat.startswith("- `first.weight`, `first.bias`: frozen")
        assert note.startswith("Recorded in eval mode, so it lacks")


def test_a_branch_that_only_rejects_bad_inputs_is_passed_over(rng):
    class Checked(torch.nn.Module):
        is_only_a_check = True

        def forward(self, x):
            assert x.isfinite().all()
            if x.ndim != 2 or x.max() > 100:
                raise ValueError("too large")
            if not (x < 100).all():
                raise ValueError("too large")
            if not self.is_only_a_check and x.sum() > 0:
                return -x
            return x.tanh()

    source, x = Checked(), rng.standard_normal((3, 4), np.float32)
    assert_same(source, load_model(source, x), x[:2])
    source.is_only_a_check = False
    with pytest.raises(ConversionError, match="branches on a tensor's value"):
        load_model(source, x)


def test_a_fixed_length_gets_a_warning_when_a_free_one_must_follow_it():
    class Unrolled(nn.Module):
        def forward(self, x, labels):
            steps = torch.stack([x[:, step] for step in range(x.shape[1])], 1)
            return steps.flatten() @ labels.flatten()

    with pytest.warns(ConversionWarning, match=r"had to fix `x.shape\[1\]` at 5"):
        load_model(Unrolled(), torch.randn(2, 5), torch.randn(2, 5))
