"""A model from transformers as Flax source, whole or one block at a time."""

import jax
import numpy as np
import pytest
from capturing import strictly
from flax import nnx
from parity import assert_close, normal, to_numpy
from tiny_models import BY_KIND, inputs_for, tiny_model
from written import write

import converters

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


def test_a_written_model_drops_where_its_source_does(rng, tmp_path):
    source = tiny_model("bert")
    inputs = inputs_for(source, BY_KIND["bert"].task, rng)
    source.save_pretrained(tmp_path / "source")
    new, text = write(converters.from_pretrained(tmp_path / "source"), tmp_path / "mine")
    assert "fusedops.dot_product_attention(" in text
    report = converters.verify(source, example_kwargs=inputs, model=new, train=True)
    assert report.ok, report


def _calls(source, rng):
    """With each of the inputs that a call may add."""
    ids = rng.integers(3, 20, (2, 6))
    whole, padding = rng.random((2, 1, 6, 6)) < 0.6 + np.eye(6), np.arange(6) >= np.array([[0], [2]])
    yield {"inputs_embeds": normal(rng, 2, 6, source.config.hidden_size), "attention_mask": padding.astype(int)}
    yield {"input_ids": ids, "position_ids": np.array([[0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 2, 3]]), "use_cache": False}
    yield {"input_ids": ids, "attention_mask": np.where(whole, normal(rng, 2, 1, 6, 6), np.float32(-1e30))}
    yield {"input_ids": ids, "labels": ids, "num_items_in_batch": 7, "output_hidden_states": True}
    yield {"input_ids": ids, "logits_to_keep": 2, "output_attentions": True}
    yield {"input_ids": ids, "logits_to_keep": np.array([1, 4]), "return_dict": False}


@pytest.mark.parametrize(("kind", "attention"), [("mistral", "sdpa"), ("gpt2", "eager")])
def test_it_takes_the_optional_inputs(kind, attention, torch, rng, tmp_path):
    source = tiny_model(kind, attn_implementation=attention, use_cache=False)
    new, _ = write(converters.load_model(source), tmp_path)
    for inputs in _calls(source, rng):
        arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
        source.set_attn_implementation("eager" if "output_attentions" in inputs else attention)
        expected = source(**inputs | {name: torch.tensor(x) for name, x in arrays.items()})
        expected = expected if isinstance(expected, tuple) else expected.to_tuple()
        outputs = nnx.jit(lambda model, arrays, inputs=inputs: model(**inputs | arrays))(new, arrays)
        assert_close(outputs, jax.tree.map(to_numpy, expected), 1e-4)


@pytest.mark.parametrize(("kind", "settings"), [("bart", {}), ("granite", {"logits_scaling": 3.0})])
def test_the_loss_is_joined_to_a_head_with_a_bias_or_a_scale(kind, settings, rng, tmp_path):
    source = tiny_model(kind, **settings)
    for buffer in source.buffers() if kind == "bart" else ():
        buffer.normal_()
    new, text = write(converters.load_model(source), tmp_path)
    assert "linear_cross_entropy(" in text
    report = converters.verify(
        source, example_kwargs=inputs_for(source, BY_KIND[kind].task, rng), model=new, train=True
    )
    assert report.ok, report


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_written_block_goes_back(kind, torch, rng, tmp_path):
    source = tiny_model(kind)
    source.save_pretrained(tmp_path / "source")
    model, ids = converters.from_pretrained(tmp_path / "source"), rng.integers(3, 20, (2, 5))
    blocks = model.model.layers if kind == "llama" else model.transformer.h
    exec(converters.flax_source(blocks[0]), namespace := {})
    block = namespace[type((source.model.layers if kind == "llama" else source.transformer.h)[0]).__name__](
        rngs=nnx.Rngs(0)
    )
    nnx.update(block, nnx.state(blocks[0]))
    block.eval()
    blocks[0] = block

    expected = source.generate(torch.tensor(ids), max_new_tokens=3, do_sample=False)
    with strictly():  # so it has used its cache
        assert_close(converters.generate(model, ids, max_new_tokens=3), expected.numpy())
    inputs = inputs_for(source, BY_KIND[kind].task, rng)
    report = converters.verify(source, example_kwargs=inputs, model=model, train=True)
    assert report.ok, report
    with pytest.warns(converters.ConversionWarning, match="Only the weights of"):
        converters.save_pretrained(model, tmp_path / "back")
    torch.testing.assert_close(type(source).from_pretrained(tmp_path / "back").state_dict(), source.state_dict())
