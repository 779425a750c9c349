"""A call that leaves out an input gets what the source computes without it, whatever its other inputs hold."""

import numpy as np
import pytest
from flax import nnx
from parity import assert_close, to_numpy
from tiny_models import BATCH, LENGTH, VOCABULARY, inputs_for, text_batch, tiny_model

from converters import ConversionError, from_pretrained, load_model, verify

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
slow = pytest.mark.slow

IN_ORDER = np.tile(np.arange(LENGTH), (BATCH, 1))


def assert_same(source, model, inputs):
    """The source is called as in training, without a cache."""
    expected = source(**{name: torch.tensor(x) for name, x in inputs.items()}, use_cache=False)
    outputs = nnx.jit(lambda model, inputs: model(**inputs))(model, inputs)
    assert_close(dict(outputs), {name: to_numpy(y) for name, y in expected.items()}, 1e-4)
    return outputs


def packed_batch(rng, shape):
    """Each row holds documents of random lengths, whose positions count from zero."""
    places = np.arange(shape[1])
    starts = np.maximum.accumulate(np.where(rng.random(shape) < 0.2, places, 0), axis=1)
    return {"input_ids": rng.integers(3, VOCABULARY, shape), "position_ids": places - starts}


@pytest.mark.parametrize(
    ("kind", "attention", "mask_type"),
    [
        ("mistral", "sdpa", None),
        pytest.param("gemma2", "eager", bool, marks=slow),
        pytest.param("gpt2", "sdpa", np.int64, marks=slow),
    ],
)
def test_packed_documents_stay_apart_unless_there_is_a_mask(kind, attention, mask_type, rng, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path)
    source = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=attention)
    example = {"input_ids": text_batch(rng)["input_ids"], "position_ids": IN_ORDER}
    if mask_type:
        example["attention_mask"] = np.ones((BATCH, LENGTH), mask_type)
    model = from_pretrained(tmp_path, example_kwargs=example, attn_implementation=attention)

    batch = packed_batch(rng, (4, 17))
    apart = assert_same(source, model, batch | {"labels": batch["input_ids"]})
    together = assert_same(source, model, batch | {"attention_mask": np.ones((4, 17), bool)})
    assert np.abs(apart.logits - together.logits).max() > 0.01
    assert_same(source, model, batch | {"attention_mask": text_batch(rng, (4, 17))["attention_mask"]})


@slow
def test_packed_documents_train_as_in_the_source(rng):
    source = tiny_model("llama", use_cache=False)
    example = text_batch(rng) | {"position_ids": IN_ORDER, "labels": IN_ORDER}
    model = load_model(source, example_kwargs=example)
    batch = packed_batch(rng, (4, 17))
    report = verify(source, example_kwargs=batch | {"labels": batch["input_ids"]}, model=model, train=True)
    assert report.ok, report
    assert report.gradients


def test_packed_documents_are_refused_if_the_patch_is_not_reached(rng, monkeypatch):
    from converters.frontends.transformers import patches

    monkeypatch.setattr(patches, "_builds_masks", lambda value: False)
    source = tiny_model("llama")
    model, batch = load_model(source), packed_batch(rng, (4, 17))
    assert_same(source, model, {"input_ids": batch["input_ids"]})
    with pytest.raises(ConversionError, match="needs `attention_mask`"):
        model(**batch)


def test_token_types_that_the_model_derives_from_its_tokens_get_no_stand_in(rng):
    from converters.frontends.transformers.stand_ins import stand_in_for

    class AfterTheEnd(transformers.BertModel):
        def forward(self, input_ids, token_type_ids=None):
            if token_type_ids is None:
                token_type_ids = ((input_ids == self.config.eos_token_id).cumsum(1) > 0).long()
            return super().forward(input_ids, token_type_ids=token_type_ids)

    ids = torch.tensor(rng.integers(3, VOCABULARY, (BATCH, LENGTH)))
    inputs, plain = {"input_ids": ids, "token_type_ids": torch.zeros_like(ids)}, tiny_model("bert", "")
    assert stand_in_for(plain, "token_type_ids", inputs)
    assert stand_in_for(AfterTheEnd(plain.config), "token_type_ids", inputs) is None


@slow
def test_an_input_without_a_stand_in_is_asked_for(rng):
    """GPT-2 adds an embedding for any token type, also for 0."""
    batch = text_batch(rng)
    model = load_model(tiny_model("gpt2"), example_kwargs=batch | {"token_type_ids": batch["attention_mask"]})
    with pytest.raises(ConversionError, match="needs `token_type_ids`"):
        model(**batch)


@slow
@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_an_example_whose_labels_make_the_decoders_inputs(kind, rng):
    source = tiny_model(kind)
    batch = inputs_for(source, "Seq2SeqLM", rng)
    model = load_model(source, example_kwargs=batch)
    assert_same(source, model, batch)
    if kind == "bart":  # without labels, its decoder reads the encoder's tokens
        assert_same(source, model, text_batch(rng))
    else:
        with pytest.raises(ConversionError, match="needs `decoder_input_ids`"):
            model(**text_batch(rng))


@slow
def test_as_many_classes_as_the_example_has_tokens(rng):
    source = tiny_model("distilbert", num_labels=LENGTH, problem_type="multi_label_classification")
    model = load_model(source, example_kwargs=text_batch(rng) | {"labels": np.zeros((BATCH, LENGTH), np.float32)})
    assert_same(source, model, text_batch(rng, (2, LENGTH + 4)))
