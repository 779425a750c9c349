"""`generate` gives transformers' tokens, and follows the model as it is changed."""

import copy
import dataclasses
import functools
import json
import re
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from capturing import strictly
from flax import nnx
from generating import NEW, PROMPTS, Uncached, assert_same_tokens, converted, lively, their_tokens, with_config
from parity import assert_close, to_numpy
from tiny_models import HEADS, POSITIONS, TOKENS, VOCABULARY, WIDTH, text_batch, tiny_model

from converters import (
    ConversionError,
    ConversionWarning,
    add_lora,
    from_pretrained,
    generate,
    generation,
    load_model,
    load_weights,
    resize_token_embeddings,
    save_model,
)
from converters.common.trees import follow
from converters.generation.choosing import Sampling, apply_settings, sample
from converters.generation.hoisting import hoisted
from converters.generation.loop import decode
from converters.generation.settings import read_settings
from converters.graph.units import Unit
from converters.model.interface import set_source, source_of

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from converters.frontends.transformers.decoding import capture_step  # noqa: E402
from converters.frontends.transformers.examples import example_inputs  # noqa: E402

slow = pytest.mark.slow
# The TrOCR of early versions of transformers refuses the mask for a cache of fixed size.
pytestmark = pytest.mark.filterwarnings("error:.*without a cache(?!.*mask should be of size)")

SMALL = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": HEADS, "intermediate_size": 40}


def tokens_from_forward(model, ids):
    """Greedy tokens for one row, from the model as it is now."""
    length = len(ids)
    ids, logits_of = np.pad(ids, (0, NEW)), nnx.jit(lambda model, ids: model(ids[None]).logits[0])
    for index in range(length, length + NEW):
        ids[index] = logits_of(model, ids)[index - 1].argmax()
    return ids


def test_greedy_tokens_of_a_padded_batch():
    tokens = assert_same_tokens(*converted("gpt2"), PROMPTS)
    assert len(np.unique(tokens[:, -NEW:])) > 5


@slow
def test_a_first_row_whose_padding_has_keys_of_zero():
    """A cache must not take its length from the keys that it holds."""
    torch.manual_seed(0)
    source = lively(tiny_model("llama"))
    source.model.embed_tokens.weight.data[TOKENS["pad_token_id"]] = 0
    assert_same_tokens(source, load_model(source), {name: x[::-1].copy() for name, x in PROMPTS.items()})


def test_padding_on_the_right_gives_the_same_new_tokens():
    source, model = converted("gpt2")
    shifts = (PROMPTS["attention_mask"] == 0).sum(axis=1)
    moved = {name: np.stack(list(map(np.roll, x, -shifts))) for name, x in PROMPTS.items()}
    expected = np.hstack([moved["input_ids"], their_tokens(source, PROMPTS)[:, -NEW:]])
    np.testing.assert_array_equal(generate(model, **moved, max_new_tokens=NEW), expected)


def test_padding_is_found_without_a_mask():
    assert_same_tokens(*converted("gpt2"), {"input_ids": PROMPTS["input_ids"]})


def test_the_repetition_penalty_counts_padding_if_the_source_does():
    """The padding token is made one that would be chosen."""
    source, model = converted("gpt2")
    favourite = int(their_tokens(source, PROMPTS)[-1, -NEW])
    padded = PROMPTS | {"input_ids": np.where(PROMPTS["attention_mask"], PROMPTS["input_ids"], favourite)}
    assert_same_tokens(source, model, padded, repetition_penalty=3.0)


@slow
def test_an_encoder_sees_its_padding_without_a_mask_if_it_does_in_the_source():
    assert_same_tokens(
        *converted("t5"), {"input_ids": np.pad(PROMPTS["input_ids"], ((0, 0), (9, 0)), constant_values=1)}
    )


def test_rows_stop_at_their_end_tokens():
    source, model = converted("gpt2")
    new = their_tokens(source, PROMPTS)[:, -NEW:]
    tokens = assert_same_tokens(source, model, PROMPTS, eos_token_id=new[[0, 1, 2], [1, 4, 6]].tolist())
    assert tokens.shape[1] < PROMPTS["input_ids"].shape[1] + NEW
    assert TOKENS["pad_token_id"] in tokens[:, -1]


def test_new_weights_are_used_without_compiling_again():
    source, model = converted("gpt2")
    before = generate(model, **PROMPTS, max_new_tokens=NEW)
    compiled = decode._cache_size()

    tuned_source, tuned = copy.deepcopy(source), nnx.clone(model)
    tuned_source.transformer.h[0].attn.c_attn.weight.data *= -1
    tuned.transformer.h[0].attn.c_attn.kernel[...] *= -1
    assert not np.array_equal(assert_same_tokens(tuned_source, tuned, PROMPTS), before)
    assert decode._cache_size() == compiled


@slow
def test_a_model_in_training_generates_without_dropout_and_stays_in_training():
    source, model = converted("t5")
    model = nnx.clone(model)
    model.train()
    assert_same_tokens(source, model, text_batch(np.random.default_rng(1)))
    assert not model.deterministic


@slow
def test_under_jit_rows_are_padded_to_the_full_length():
    source, model = converted("gpt2")
    ends = their_tokens(source, PROMPTS)[:, -NEW + 2].tolist()
    expected = their_tokens(source, PROMPTS, eos_token_id=ends)
    tokens = nnx.jit(lambda model, x: generate(model, **x, max_new_tokens=NEW, eos_token_id=ends))(model, PROMPTS)
    missing = PROMPTS["input_ids"].shape[1] + NEW - expected.shape[1]
    np.testing.assert_array_equal(tokens, np.pad(expected, ((0, 0), (0, missing)), constant_values=1))


class Negated(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return -self.inner(x)


def assert_follows_forward(changed, original):
    tokens = generate(changed, **PROMPTS, max_new_tokens=NEW, eos_token_id=None)
    assert not np.array_equal(tokens, generate(original, **PROMPTS, max_new_tokens=NEW, eos_token_id=None))
    padding = (PROMPTS["attention_mask"][-1] == 0).sum()
    np.testing.assert_array_equal(
        tokens[-1, padding:], tokens_from_forward(changed, PROMPTS["input_ids"][-1, padding:])
    )


@slow
def test_replaced_linear_layers_are_called_with_the_cache():
    _, model = converted("mistral")
    changed = nnx.clone(model)
    block = changed.model.layers[0]
    block.self_attn.k_proj = Negated(block.self_attn.k_proj)
    changed.lm_head = nnx.Linear(WIDTH, VOCABULARY, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    assert_follows_forward(changed, model)


@slow
def test_padding_takes_up_positions_without_the_cache_if_it_does_in_the_source():
    torch.manual_seed(0)
    source = transformers.BartForCausalLM(tiny_model("bart", init_std=0.4, forced_eos_token_id=None).config).eval()
    model = load_model(source)
    model.model.decoder.layers[0].self_attn = Uncached(model.model.decoder.layers[0].self_attn)
    with pytest.warns(ConversionWarning, match="without a cache"):
        assert_same_tokens(source, model, PROMPTS)


@slow
def test_adapters_are_used_with_the_cache():
    _, model = converted("gpt2")
    adapted = nnx.clone(model)
    add_lora(adapted, rank=2, rngs=nnx.Rngs(0))
    factors = nnx.state(adapted, nnx.LoRAParam)
    rng = np.random.default_rng(0)
    nnx.update(adapted, jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.3, x.shape), x.dtype), factors))
    assert_follows_forward(adapted, model)
    compiled = decode._cache_size()
    generate(adapted, **PROMPTS, max_new_tokens=NEW, eos_token_id=None)
    assert decode._cache_size() == compiled


@slow
@pytest.mark.parametrize(("kind", "option"), [("gpt2", "dtype"), ("mistral", "param_dtype")])
def test_adapters_are_not_rounded_into_narrow_weights(kind, option):
    """The weight's rows cancel each other, so the layer's result is that of an update too small to be added to it."""
    source = copy.deepcopy(converted(kind)[0])
    first, last = ("c_fc", "c_proj") if kind == "gpt2" else ("(gate|up)_proj", "down_proj")
    for name, weight in source.named_parameters():
        by_input = weight.data if kind == "gpt2" else weight.data.t()
        if re.search(rf"mlp\.{first}", name):
            by_input[..., 1::2] = by_input[..., ::2]
        elif name.endswith(f"mlp.{last}.weight"):
            by_input[:] = 0
            by_input[0], by_input[1] = 2.0**14, -(2.0**14)
    model = load_model(source, **{option: jnp.bfloat16})
    adapted = nnx.clone(model)
    add_lora(adapted, rank=2, rngs=nnx.Rngs(0))
    for path, factor in nnx.to_flat_state(nnx.state(adapted, nnx.LoRAParam)):
        if "mlp" in path and last in path:
            values = np.random.default_rng(0).normal(0, 1, factor.shape)
            if path[-1] == "lora_a":
                values[2:] = 0
            follow(adapted, tuple(map(str, path)))[...] = jnp.asarray(values, factor.dtype)
    assert_follows_forward(adapted, model)


@slow
def test_rounding_in_a_narrow_source_does_not_cost_the_cache(torch):
    source = tiny_model("llama").to(torch.bfloat16)
    # Stands for many layers, whose rounding differs with the number of tokens in a call.
    source.model.norm.register_forward_hook(lambda _, inputs, y: y * (1 + 8 * torch.finfo(y.dtype).eps * y.shape[1]))
    model = load_model(source, param_dtype=jnp.bfloat16)
    assert source_of(model).pretrained.decoding_step.failure == ""


@slow
def test_the_config_decides_whether_to_sample():
    source, model = converted("gpt2")
    config = {"do_sample": True, "temperature": 1.5, "top_k": 7, "top_p": 0.9}
    sampler = with_config(model, config)

    options = {**PROMPTS, "max_new_tokens": NEW, "rngs": 3}
    drawn, greedy = generate(sampler, **options), their_tokens(source, PROMPTS)
    assert not np.array_equal(drawn, greedy)
    np.testing.assert_array_equal(drawn, generate(model, **options, **config))
    np.testing.assert_array_equal(generate(sampler, **options, do_sample=False), greedy)
    np.testing.assert_array_equal(generate(sampler, **options, temperature=0), greedy)


@slow
def test_a_saved_model_generates_without_torch_or_transformers(tmp_path):
    source, model = converted("gpt2")
    save_model(model, tmp_path)
    ids = PROMPTS["input_ids"][:1]
    code = f"""
import sys, warnings
sys.modules["torch"] = sys.modules["transformers"] = None
import converters
warnings.simplefilter("error", converters.ConversionWarning)
print(converters.generate(converters.load_model(sys.argv[1]), {ids.tolist()}, max_new_tokens={NEW}).tolist())
"""
    printed = subprocess.run([sys.executable, "-c", code, tmp_path], check=True, capture_output=True, text=True)
    assert printed.stdout.strip() == str(their_tokens(source, {"input_ids": ids}).tolist())


@slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_model(axis_type, tmp_path):
    source, model = converted("gpt2")
    save_model(model, tmp_path)
    mesh = jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices("cpu")[:2])
    assert_same_tokens(source, load_model(tmp_path, sharding=mesh, remat=True), PROMPTS)


@slow
def test_an_encoder_decoder_with_a_prompt_for_its_decoder():
    source, model = converted("t5")
    inputs = text_batch(np.random.default_rng(1)) | {"decoder_input_ids": np.array([[7, 9], [11, 5], [4, 30]])}
    tokens = assert_same_tokens(source, model, inputs)
    assert (tokens[:, 0] == TOKENS["decoder_start_token_id"]).all()

    # Under `jit`, a prompt that is closed over can still get the start token, and a traced one cannot.
    prompt = inputs.pop("decoder_input_ids")
    run = functools.partial(generate, **inputs, max_new_tokens=NEW)
    closed_over = nnx.jit(lambda model: run(model, decoder_input_ids=prompt))(model)
    np.testing.assert_array_equal(closed_over[:, : tokens.shape[1]], tokens)
    with pytest.raises(Exception, match="must begin with the start token"):
        nnx.jit(lambda model, prompt: run(model, decoder_input_ids=prompt))(model, prompt).block_until_ready()


@slow
@pytest.mark.filterwarnings("ignore:.*frozen in the source")
@pytest.mark.parametrize("kind", ["mistral", "whisper"])
def test_other_architectures(kind, rng):
    inputs = PROMPTS
    if kind == "whisper":
        inputs = {"input_features": rng.standard_normal((3, 7, 20), np.float32)}
        inputs["decoder_input_ids"] = np.array([[TOKENS["decoder_start_token_id"], 5, 6]] * 3)
    assert_same_tokens(*converted(kind), inputs)
    if kind == "whisper":
        with pytest.raises(ConversionError, match=r"`generate` of its own.*`decoder_input_ids`"):
            generate(converted(kind)[1], inputs["input_features"], max_new_tokens=NEW)


@slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        # The window is wider than the examples of a conversion, and the text outgrows it.
        ("gpt_neo", {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 24}),
        ("mpt", {"max_seq_len": POSITIONS}),
        ("mixtral", {"output_router_logits": True}),
    ],
)
def test_code_that_was_not_written_for_a_fixed_cache(kind, settings):
    torch.manual_seed(0)
    source = tiny_model(kind, "CausalLM", initializer_range=0.3, **settings)
    model = load_model(source)
    source.config.output_router_logits = False
    assert_same_tokens(source, model, PROMPTS, max_new_tokens=POSITIONS - 8, eos_token_id=None)
    assert_same_tokens(source, model, PROMPTS, num_beams=2)
    assert_same_tokens(source, model, {"input_ids": np.array([[7]])}, max_new_tokens=1)


def long_rope(kind):
    """Its frequencies switch after 12 tokens."""
    pairs = WIDTH // HEADS // 2
    factors = {"short_factor": [1.0 + index / 9 for index in range(pairs)], "long_factor": [7.0] * pairs}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 12, **factors}
    extra = {"original_max_position_embeddings": 12} if kind == "phi3" else {}
    torch.manual_seed(0)
    return lively(tiny_model(kind, rope_parameters=rope, **extra))


@slow
@pytest.mark.parametrize("kind", ["phi3", "llama"])
def test_longrope_across_its_switch(kind, rng):
    """Phi-3 reads its text again at the switch, and Llama keeps its cache."""
    source = long_rope(kind)
    with strictly():
        model = load_model(source)
    for length in (12, 13, 5):
        ids = rng.integers(3, VOCABULARY, (2, length))
        logits = jax.jit(lambda ids: model(ids).logits)(ids)
        assert_close(logits, to_numpy(source(torch.tensor(ids)).logits), 1e-4)

    # Early versions of transformers drop the cache of Phi-3 and pass it only the last token, so it runs without one.
    expected = their_tokens(source, PROMPTS, eos_token_id=None, use_cache=kind == "llama")
    np.testing.assert_array_equal(generate(model, **PROMPTS, max_new_tokens=NEW, eos_token_id=None), expected)

    model.model.layers[0].self_attn = Uncached(model.model.layers[0].self_attn)
    with pytest.raises(ConversionError, match=r"rotary frequencies.*`max_new_tokens=4`"):
        generate(model, **PROMPTS, max_new_tokens=NEW)


@slow
def test_dynamic_rope_beyond_its_length():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    torch.manual_seed(0)
    source = lively(tiny_model("llama", rope_parameters=rope, max_position_embeddings=12, num_hidden_layers=2))
    model, longer = load_model(source), text_batch(np.random.default_rng(0), (1, 15))
    for inputs, options in ((PROMPTS, {}), (PROMPTS, {"num_beams": 2}), (longer, {})):
        # The source remembers the longest text that it has seen.
        assert_same_tokens(copy.deepcopy(source), model, inputs, eos_token_id=None, **options)

    model.model.layers[0].self_attn = Uncached(model.model.layers[0].self_attn)
    with pytest.raises(ConversionError, match=r"rotary frequencies.*`max_new_tokens=1`"):
        generate(model, **longer, max_new_tokens=NEW)


@slow
@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_new_tokens_are_read_and_chosen(kind):
    source, model = copy.deepcopy(converted(kind)[0]), nnx.clone(converted(kind)[1])
    source.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    resize_token_embeddings(model, VOCABULARY + 3)
    source.get_input_embeddings().weight.data[VOCABULARY:].normal_()
    load_weights(model, source.state_dict())
    inputs = PROMPTS | {"input_ids": np.where(PROMPTS["input_ids"] > 40, VOCABULARY + 1, PROMPTS["input_ids"])}
    assert assert_same_tokens(source, model, inputs, num_beams=2)[:, -NEW:].max() >= VOCABULARY


def reader_of_images(encoder):
    """Its decoder is TrOCR's, which makes its positions with `arange` from the length of its cache."""
    decoder = transformers.TrOCRConfig(
        vocab_size=VOCABULARY, d_model=WIDTH, decoder_layers=1, decoder_attention_heads=HEADS, decoder_ffn_dim=40,
        init_std=0.4,
    )  # fmt: skip
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder, **TOKENS)
    torch.manual_seed(0)
    return transformers.VisionEncoderDecoderModel(config).eval()


@slow
def test_a_decoder_that_counts_from_the_length_of_its_cache(rng):
    source = reader_of_images(transformers.ViTConfig(**SMALL, image_size=8, patch_size=4))
    model, inputs = load_model(source), {"pixel_values": rng.standard_normal((3, 3, 8, 8), np.float32)}
    assert_same_tokens(source, model, inputs)
    assert_same_tokens(source, model, inputs | {"input_ids": np.array([[7, 9], [11, 5], [4, 30]])})


@slow
def test_a_prompt_gets_no_start_token_if_the_source_adds_none(rng):
    stages = {"embed_dim": WIDTH, "depths": [1], "num_heads": [2], "window_size": 4}
    source = reader_of_images(transformers.DonutSwinConfig(image_size=16, patch_size=2, **stages))
    model = load_model(source)
    inputs = {"pixel_values": rng.standard_normal((2, 3, 16, 16), np.float32)}
    tokens = assert_same_tokens(source, model, inputs | {"decoder_input_ids": np.array([[7, 9], [11, 5]])})
    assert tokens[:, 0].tolist() == [7, 11]


def with_own_generate(kind):
    source = tiny_model(kind)
    source.generate = functools.partial(source.generate, suppress_tokens=[5])
    return source


def captioner():
    text = SMALL | {"vocab_size": VOCABULARY, "bos_token_id": 3, "sep_token_id": 4}
    config = transformers.BlipConfig(text_config=text, vision_config=SMALL | {"image_size": 8, "patch_size": 4})
    return transformers.BlipForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (captioner, "has a `generate` of its own"),
        (lambda: with_own_generate("gpt2"), "has a `generate` of its own"),
        (lambda: with_own_generate("t5"), "has a `generate` of its own"),
        (lambda: tiny_model("roberta", "CausalLM", is_decoder=True), "more than its tokens"),
        (lambda: tiny_model("bert", "CausalLM"), "attend to later ones"),
    ],
)
def test_a_model_that_generates_in_another_way_is_refused(make, cause):
    source = make()
    model, record = nnx.clone(converted("gpt2")[1]), source_of(converted("gpt2")[1])
    step = capture_step(source, example_inputs(source, (), {}), Unit())
    set_source(model, dataclasses.replace(record, pretrained=record.pretrained._replace(decoding_step=step)))
    with pytest.raises(ConversionError, match=f"{type(source).__name__}.*{cause}"):
        generate(model, **PROMPTS, max_new_tokens=NEW)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 3},
        {"encoder_no_repeat_ngram_size": 3},
        {"suppress_tokens": [1, 3], "begin_suppress_tokens": [0, 4]},
        {"begin_suppress_tokens": [0, 4], "forced_bos_token_id": 3, "forced_eos_token_id": 2},
        {"bad_words_ids": [[2], [4], [1, 3], [0, 1, 0]]},
        {"min_length": 6},
        {"min_length": 9, "min_new_tokens": 3},
    ],
    ids=" ".join,
)
def test_settings_change_the_logits_as_in_transformers(options, rng):
    batch, length, vocabulary = 16, 12, 5
    config = transformers.GenerationConfig(eos_token_id=2, pad_token_id=1, max_length=length, **options)
    source, _ = converted("gpt2")
    source._prepare_special_tokens(config, device="cpu")
    if config.min_new_tokens:
        config.min_length = 0
    ids, given = rng.integers(0, vocabulary, (batch, length)), rng.integers(0, vocabulary, (batch, 7))
    processors = source._get_logits_processor(config, 1, torch.tensor(given), device="cpu")
    logits = rng.standard_normal((batch, vocabulary), np.float32)
    settings = read_settings({"eos_token_id": 2}, options)

    @jax.jit
    def ours(ids, index):
        so_far = jnp.broadcast_to(jnp.arange(length) < index, ids.shape)
        return apply_settings(jnp.asarray(logits), settings, ids, so_far, index, 1, jnp.asarray(given))

    # Early versions of transformers overlook a bad word that begins with the text's first token.
    for index in range(3 if "bad_words_ids" in options else 1, length):
        expected = processors(torch.tensor(ids[:, :index]), torch.tensor(logits))
        np.testing.assert_allclose(ours(ids, index), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(0.7, None, None, None), (1.5, 6, 0.8, None), (1.0, None, 1e-6, None), (0.6, None, 0.99, 0.15)],
)
def test_draws_have_transformers_distribution(temperature, top_k, top_p, min_p, rng):
    logits, draws = rng.standard_normal((1, 12), np.float32), 20_000
    scores = torch.tensor(logits) / temperature
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = transformers.TopPLogitsWarper(top_p)(None, scores) if top_p else scores
    scores = transformers.MinPLogitsWarper(min_p)(None, scores) if min_p else scores
    expected = scores.softmax(-1)[0].numpy()

    sampling = Sampling(jax.random.key(0), temperature, top_p, top_k, min_p)
    tokens = jax.jit(sample)(logits.repeat(draws, axis=0), sampling, 3)
    shares = np.bincount(tokens, minlength=12) / draws
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.012)


@slow
def test_sampling_follows_its_seed():
    source, model = converted("gpt2")
    draw = functools.partial(generate, model, **PROMPTS, max_new_tokens=NEW, temperature=2.0, top_p=0.9)
    rngs = nnx.Rngs(0)
    np.testing.assert_array_equal(draw(rngs=1), draw(rngs=jax.random.key(1)))
    compiled = decode._cache_size()
    assert not np.array_equal(draw(rngs=rngs), draw(rngs=rngs))
    assert not np.array_equal(draw(), draw())
    np.testing.assert_array_equal(draw(temperature=1e-6, top_p=0.5), their_tokens(source, PROMPTS))
    assert decode._cache_size() == compiled


def test_settings_that_are_not_supported_are_refused():
    with pytest.raises(ConversionError, match=r"`guidance_scale=4, max_time=3`.*`guidance_scale=1, max_time=None`"):
        read_settings({"guidance_scale": 4, "max_time": 3}, {})
    with pytest.raises(ConversionError, match=r"`typical_p=0\.1`"):
        read_settings({"typical_p": 0.1}, {}, samples=True)
    assert read_settings({"typical_p": 0.1, "num_beam_groups": 2}, {}) == read_settings({}, {})
    assert read_settings({"max_time": 4, "eos_token_id": [7, 8]}, {"max_time": None}).pad_token_id == 7


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"num_beams": 2, "num_beam_groups": 2, "sequence_bias": [[[3], 1.0]]}, {}),
        ({"num_beams": 4, "num_return_sequences": 3}, {"num_beams": 1}),
        ({}, {"max_new_tokens": POSITIONS}),
    ],
)
def test_the_advice_of_an_error_is_taken(config, options, monkeypatch):
    class Accepted(Exception):
        pass

    monkeypatch.setattr(generation, "continue_prompt", mock.Mock(side_effect=Accepted))
    model = with_config(converted("gpt2")[1], config)
    call = functools.partial(generate, model, **PROMPTS, **{"max_new_tokens": NEW} | options)
    with pytest.raises(ConversionError, match="Pass `") as refusal:
        call()
    for advice in re.findall("`(.*?)`", str(refusal.value).partition("Pass")[2]):
        with pytest.raises(Accepted):
            call(**{name: json.loads(x.replace("None", "null")) for name, x in re.findall(r"(\w+)=(\w+)", advice)})


def test_a_misspelt_setting_gets_no_suggestion_that_is_refused():
    with pytest.raises(ConversionError, match="max_new_tokens") as refusal:
        generate(converted("gpt2")[1], **PROMPTS, max_tim=3)
    assert "max_time" not in str(refusal.value)


def test_hoisting_leaves_only_what_varies(rng):
    encoded, weight, x = (jnp.asarray(rng.standard_normal((4, 4), np.float32)) for _ in range(3))

    def body(x):
        return {"y": x @ jnp.tanh(encoded @ weight), "z": x @ weight.T}

    rest = hoisted(body, x)
    operators = [equation.primitive.name for equation in jax.make_jaxpr(rest)(x).eqns]
    assert operators == ["dot_general", "transpose", "dot_general"]
    jax.tree.map(np.testing.assert_array_equal, rest(x), body(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_ids": None, "attention_mask": None}, "needs `input_ids`"),
        ({"input_ids": "a prompt"}, "array of token ids"),
        ({"input_ids": [3, 4]}, r"shape \[batch, length\]"),
        ({"input_ids": [[3, 4], [5]]}, "padding=True"),
        ({"input_ids": np.ones((3, 9))}, "must be integers"),
        ({"input_ids": PROMPTS["input_ids"] + VOCABULARY}, "vocabulary"),
        ({"attention_mask": np.ones((3, 4))}, "shape of `input_ids`"),
        ({"attention_mask": np.zeros((3, 9))}, "hides a whole row"),
        ({"max_new_tokens": 0}, "positive integer"),
        ({"max_new_tokens": POSITIONS}, f"Pass `max_new_tokens={POSITIONS - 8}` or fewer"),
        ({"temperature": -1.0}, "`temperature`"),
        ({"temperature": 1.0, "top_k": -1}, "`top_k`"),
        ({"temperature": 1.0, "top_p": 0.0}, "`top_p`"),
        ({"do_sample": True, "temperature": 0}, "contradicts"),
        ({"temperature": 1.0, "min_p": 2}, "`min_p`"),
        ({"max_time": 4}, "does not support `max_time=4`"),
        ({"max_new_tokens": None}, "sets no length"),
        ({"max_new_tokens": None, "max_length": 9}, "leaves no room"),
        ({"num_beams": 0}, "positive integer"),
        ({"num_return_sequences": 2}, "as many beams"),
        ({"early_stopping": "always"}, "'never'"),
        ({"length_penalty": "2"}, "a number"),
        ({"logits_processor": [transformers.TopKLogitsWarper(2)]}, "JAX functions"),
        ({"logits_processor": lambda scores: scores}, r"`\(ids, scores\)`"),
        ({"logits_processor": lambda ids, scores: scores[0]}, "must return scores of shape"),
        ({"eos_token": 3}, "takes no `eos_token`.*eos_token_id"),
        ({"eos_token_id": "."}, "takes integers"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ConversionError, match=message):
        generate(converted("gpt2")[1], **PROMPTS | {"max_new_tokens": NEW} | options)


def test_a_module_that_is_no_whole_model_is_refused():
    with pytest.raises(ConversionError, match="whole model from `from_pretrained`"):
        generate(converted("gpt2")[1].transformer, **PROMPTS, max_new_tokens=NEW)


@pytest.mark.download
@pytest.mark.filterwarnings("ignore:.*frozen in the source")
@pytest.mark.parametrize("name", ["distilgpt2", "SmolLM2-135M-Instruct", "t5-small", "whisper-tiny"])
def test_released_models(name):
    from generation import REPOSITORIES, load_source, prompts_for

    source = load_source(name)
    model = from_pretrained(REPOSITORIES[name], param_dtype=jnp.float32)
    assert_same_tokens(source, model, prompts_for(name, batch=3), max_new_tokens=32)
    assert_same_tokens(source, model, prompts_for(name, batch=1), max_new_tokens=32, min_new_tokens=32)


@pytest.mark.download
def test_released_beams():
    from generation import REPOSITORIES, load_source, prompts_for

    name = "flan-t5-small"
    source, model = load_source(name), from_pretrained(REPOSITORIES[name])
    inputs = prompts_for(name, batch=3)
    assert_same_tokens(source, model, inputs, max_new_tokens=32, num_beams=4, num_return_sequences=4)
    summarising = {"early_stopping": True, "length_penalty": 2.0, "min_length": 20, "no_repeat_ngram_size": 3}
    assert_same_tokens(source, model, inputs, max_new_tokens=48, num_beams=4, **summarising)
