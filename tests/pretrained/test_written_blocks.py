"""A model from transformers as Flax source, whole or one block at a time."""

import jax
import pytest
from flax import nnx
from parity import assert_close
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
    with pytest.warns(converters.ConversionWarning, match="without a cache"):
        assert_close(converters.generate(model, ids, max_new_tokens=3), expected.numpy())
    inputs = inputs_for(source, BY_KIND[kind].task, rng)
    report = converters.verify(source, example_kwargs=inputs, model=model, train=True)
    assert report.ok, report
    with pytest.warns(converters.ConversionWarning, match="Only the weights of"):
        converters.save_pretrained(model, tmp_path / "back")
    torch.testing.assert_close(type(source).from_pretrained(tmp_path / "back").state_dict(), source.state_dict())
