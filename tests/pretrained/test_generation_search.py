"""Beams, several texts for a prompt, the user's processors and log probabilities."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from generating import NEW, PROMPTS, Uncached, assert_same_tokens, converted, their_tokens, with_config
from tiny_models import VOCABULARY, text_batch

from converters import ConversionWarning, generate
from converters.generation.choosing import highest
from converters.generation.loop import decode

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:.*without a cache")

MANY = {name: x[:, ::-1].copy() for name, x in text_batch(np.random.default_rng(2), (24, 7)).items()}
"""Padded on the left. Each prompt is a trial of its own."""


def likely_ends(source):
    """End tokens that beams meet at many lengths."""
    counts = np.bincount(their_tokens(source, MANY, eos_token_id=None)[:, -NEW:].ravel())
    return np.argsort(-counts, stable=True)[1:4].tolist()


def searches(kind, penalties, *marks):
    return [pytest.param(kind, stop, x, marks=marks) for stop in (True, False, "never") for x in penalties]


@pytest.mark.parametrize(
    ("kind", "early_stopping", "length_penalty"),
    [*searches("gpt2", [2.0]), *searches("gpt2", [-0.5], slow), *searches("t5", [1.0], slow)],
)
def test_beams_equal_transformers(kind, early_stopping, length_penalty):
    source, model = converted(kind)
    search = {"num_beams": 3, "early_stopping": early_stopping, "length_penalty": length_penalty}
    ends = likely_ends(source)
    tokens = assert_same_tokens(source, model, MANY, **search, num_return_sequences=3, eos_token_id=ends)
    assert np.isin(tokens[:, :-1], ends).any()


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2, "eos_token_id": None, "repetition_penalty": 1.5},
        {"num_beams": 5, "pad_token_id": 0, "num_return_sequences": 2, "encoder_no_repeat_ngram_size": 1},
        {"num_beams": 4, "renormalize_logits": True, "suppress_tokens": list(range(20, 50))},
    ],
    ids=" ".join,
)
def test_settings_act_on_beams_as_in_transformers(options):
    source, model = converted("gpt2")
    assert_same_tokens(source, model, MANY, **{"eos_token_id": likely_ends(source)[0]} | options)


@slow
def test_the_config_of_a_summariser_is_followed():
    source, model = converted("bart")
    config = {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0, "no_repeat_ngram_size": 2}
    config |= {"min_length": 5, "max_length": NEW + 1, "forced_bos_token_id": 0, "forced_eos_token_id": 2}
    config |= {"eos_token_id": [2, *likely_ends(source)]}
    np.testing.assert_array_equal(generate(with_config(model, config), **MANY), their_tokens(source, MANY, **config))


@slow
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_beams_without_a_cache(kind):
    source, model = converted(kind)
    model = nnx.clone(model)
    owner, name = (model.transformer.h[0], "attn") if kind == "gpt2" else (model.decoder.block[0].layer, "0")
    setattr(owner, name, Uncached(getattr(owner, name)))
    with pytest.warns(ConversionWarning, match="without a cache"):
        assert_same_tokens(source, model, PROMPTS, num_beams=2, num_return_sequences=2)


@slow
def test_beams_of_an_edited_model_keep_the_cache_under_jit():
    source, model = converted("gpt2")
    model = nnx.clone(model)
    model.transformer.h[0].mlp.act = jax.nn.gelu
    search = {"num_beams": 3, "eos_token_id": None}
    tokens = nnx.jit(lambda model, x: generate(model, **x, max_new_tokens=NEW, **search))(model, PROMPTS)
    np.testing.assert_array_equal(tokens, their_tokens(source, PROMPTS, **search))


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1.5, "top_k": 9, "rngs": 0}, pytest.param({"num_beams": 3, "min_new_tokens": 2}, marks=slow)],
)
def test_log_probs_are_those_of_the_model(options):
    source, model = converted("gpt2")
    ends = likely_ends(source)
    options = options | {"eos_token_id": ends, "pad_token_id": ends[0], "num_return_sequences": 2}
    ids, log_probs = generate(model, **MANY, max_new_tokens=NEW, return_log_probs=True, **options)
    np.testing.assert_array_equal(ids[:, :7], MANY["input_ids"].repeat(2, axis=0))
    assert not np.array_equal(ids[::2], ids[1::2])

    mask = torch.tensor(np.hstack([MANY["attention_mask"].repeat(2, axis=0), np.ones_like(ids[:, 7:])]))
    logits = source(torch.tensor(ids), attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    new = ids[:, 7:]
    expected = np.take_along_axis(logits.log_softmax(-1).detach().numpy()[:, 6:-1], new[..., None], -1)[..., 0]
    is_padding = np.isin(new, ends).cumsum(axis=1) > np.isin(new, ends)
    assert is_padding.any()
    np.testing.assert_allclose(log_probs, np.pad(np.where(is_padding, 0, expected), ((0, 0), (7, 0))), atol=1e-4)


@slow
@pytest.mark.skipif(transformers.__version__.startswith("5.0."), reason="it does not sort the candidates that it draws")
def test_sampled_beams_have_transformers_distribution():
    source, model = converted("gpt2")
    draws, ids = 4000, PROMPTS["input_ids"][:1, :3]
    options = {"num_beams": 2, "do_sample": True, "temperature": 2.0, "top_k": 8, "min_p": 0.05, "max_new_tokens": 2}
    torch.manual_seed(0)
    theirs = source.generate(torch.tensor(ids).repeat(draws, 1), **options).numpy()
    ours = generate(model, ids.repeat(draws, axis=0), **options, rngs=0)
    shares = [np.bincount(x[:, -2] * VOCABULARY + x[:, -1], minlength=VOCABULARY**2) / draws for x in (ours, theirs)]
    assert shares[1].max() < 0.5
    np.testing.assert_allclose(*shares, atol=0.03)


def test_the_highest_of_long_rows(rng):
    scores = rng.integers(0, 300, (5, 1000)).astype(np.float32)  # with ties
    scores[0, :-2] = scores[1] = -np.inf
    np.testing.assert_array_equal(jax.jit(highest, static_argnums=1)(scores, 6), jax.lax.top_k(scores, 6))


def favour_next(bonus, ids, scores):
    """Of the token after the newest. It is written for either framework."""
    return scores + bonus * (ids[:, -1:] + 1 == (jnp if isinstance(ids, jax.Array) else torch).arange(VOCABULARY)[None])


@pytest.mark.parametrize("num_beams", [1, pytest.param(3, marks=slow)])
def test_processors_act_as_in_transformers(num_beams):
    source, model = converted("gpt2")

    def both(bonus):
        theirs = [functools.partial(favour_next, bonus), lambda ids, scores: favour_next(-1.0, ids[:, :-2], scores)]
        expected = their_tokens(source, PROMPTS, num_beams=num_beams, logits_processor=theirs)
        ours = [jax.tree_util.Partial(favour_next, bonus), with_length]
        tokens = generate(model, **PROMPTS, max_new_tokens=NEW, num_beams=num_beams, logits_processor=ours)
        np.testing.assert_array_equal(tokens, expected)
        return tokens

    def with_length(ids, scores, length):
        return favour_next(-1.0, ids[:, length - 3, None], scores)

    tokens, compiled = both(1.0), decode._cache_size()
    assert not np.array_equal(tokens, both(3.0))
    assert decode._cache_size() == compiled
