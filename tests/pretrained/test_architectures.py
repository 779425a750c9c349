"""Each architecture converts with one call, trains as its source does at other sizes, and goes back."""

import pytest
import written
from capturing import strictly
from flax import nnx
from parity import assert_close, to_numpy
from tiny_models import BY_KIND, inputs_for, tiny_model

from converters import ConversionWarning, from_pretrained, load_model, save_pretrained, verify
from converters.model.interface import source_of

transformers = pytest.importorskip("transformers")
own_tree = pytest.importorskip("own_tree")

QUICK = {"distilbert"}
MOST_LINES = {"llama": 200, "bert": 200, "t5": 400, "whisper": 400, "mixtral": 400}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in BY_KIND]
)
def test_architecture(kind, torch, rng, tmp_path):
    source = tiny_model(kind)
    source.save_pretrained(tmp_path / "source")
    # DINOv2 has code of its own for the size that its positions were learned at, and this example has that size.
    with pytest.warns(ConversionWarning, match="had to fix `pixel_values") if kind == "dinov2" else strictly():
        model = from_pretrained(tmp_path / "source")
    inputs = inputs_for(source, BY_KIND[kind].task, rng)

    if source.can_generate():  # test_generation.py compares the tokens for some of them
        assert source_of(model).pretrained.decoding_step.failure == ""

    expected = source(**{name: torch.tensor(x) for name, x in inputs.items()})
    tensors = {name: to_numpy(y) for name, y in expected.items() if isinstance(y, torch.Tensor)}
    outputs = nnx.jit(lambda model, inputs: model(**inputs))(model, inputs)
    assert list(outputs) == [name for name, y in expected.items() if not isinstance(y, transformers.Cache)]
    assert_close({name: outputs[name] for name in tensors}, tensors, 1e-4)

    own_tree.assert_same_weights(source, model)
    own_tree.assert_same_calls(source, model, inputs)

    # This compares the layers' outputs, the gradients, the buffers, and each dropout with its rate.
    report = verify(source, example_kwargs=inputs, model=model, train=True)
    assert report.ok, report
    assert report.gradients

    written.assert_same_as_converted(model, tmp_path / "flax", most_lines=MOST_LINES.get(kind), **inputs)

    save_pretrained(model, tmp_path / "back")
    back, loading = type(source).from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(loading.values()), loading
    torch.testing.assert_close(back.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("bert", "gpt2", "distilbert"))]
)
def test_a_block_takes_none_for_its_mask(kind, rng):
    source = tiny_model(kind).base_model
    source.config.use_cache = False
    own_tree.assert_same_calls_without_padding(source, load_model(source), {"input_ids": rng.integers(3, 20, (3, 7))})
