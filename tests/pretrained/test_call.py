"""One default conversion takes the inputs that transformers lets each call choose."""

import copy
import functools

import jax
import numpy as np
import pytest
from flax import nnx
from parity import assert_close, normal, to_numpy
from test_omitted_inputs import assert_same, packed_batch
from tiny_models import BATCH, BY_KIND, LENGTH, VOCABULARY, WIDTH, inputs_for, text_batch, tiny_model

import converters
from converters import ConversionError

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
slow = pytest.mark.slow


@functools.cache
def pair(kind):
    """Tests that change either must copy it."""
    torch.manual_seed(0)
    special = {
        "t5": {"num_layers": 2},
        "bart": {"encoder_layers": 2},
        "marian": {"scale_embedding": True},
        "resnet": {},
    }
    source = tiny_model(kind, **special.get(kind, {"num_hidden_layers": 2}))
    return source, converters.load_model(source)


def kinds(quick, others):
    return pytest.mark.parametrize("kind", [quick, *(pytest.param(kind, marks=slow) for kind in others.split())])


def as_tensors(inputs):
    return {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}


def assert_same_with(source, model, inputs, **options):
    """`options` are Python values, which `jit` closes over."""
    expected = source(**as_tensors(inputs | options), use_cache=False)
    outputs = nnx.jit(lambda model, inputs: model(**inputs, **options))(model, inputs)
    assert list(outputs) == list(expected)
    assert_close(list(outputs.values()), jax.tree.map(to_numpy, list(expected.values())), 1e-4)


@kinds("llama", "gpt2 bert roberta t5 marian gemma2")
def test_embeddings_in_place_of_ids(kind, rng):
    source, model = pair(kind)
    inputs = inputs_for(source, BY_KIND[kind].task, rng)
    ids, embeddings = inputs.pop("input_ids"), normal(rng, BATCH, LENGTH, WIDTH)
    theirs = torch.tensor(embeddings, requires_grad=True)
    expected = source(**as_tensors(inputs), inputs_embeds=theirs).loss
    loss, gradient = jax.jit(jax.value_and_grad(lambda x: model(**inputs, inputs_embeds=x).loss))(embeddings)
    assert_close((loss, gradient), [to_numpy(x) for x in (expected, *torch.autograd.grad(expected, theirs))], 1e-4)

    with pytest.raises(ConversionError, match="either `input_ids` or `inputs_embeds`"):
        model(**inputs, input_ids=ids, inputs_embeds=embeddings)
    with pytest.raises(ConversionError, match="needs `input_ids`"):
        model(**inputs)


@kinds("llama", "gpt2 bert roberta opt gemma2 gptj")
def test_positions(kind, rng):
    source, model = pair(kind)
    batch = packed_batch(rng, (4, 17))
    left_padded = {name: x[:, ::-1].copy() for name, x in text_batch(rng, (4, 17)).items()}
    assert_same(source, model, left_padded)
    assert_same(source, model, batch)
    assert_same(source, model, left_padded | {"position_ids": batch["position_ids"][:1]})
    with pytest.raises(ConversionError, match="one position for each token"):
        model(**batch | {"position_ids": batch["position_ids"][:, :1]})


def test_a_packed_row_takes_linear_memory():
    _, model = pair("llama")
    length = 4096
    ids = np.zeros((1, length), int)
    step = jax.jit(jax.grad(lambda model, ids: model(ids, position_ids=ids, labels=ids).loss, allow_int=True))
    assert step.lower(model, ids).compile().memory_analysis().temp_size_in_bytes < length**2


@slow
def test_a_packed_row_may_be_longer_than_the_table_of_positions(rng):
    source, model = pair("gpt2")
    batch = packed_batch(rng, (2, 100))
    assert_same(source, model, batch)
    with pytest.raises(ConversionError, match="has 64 positions"):
        model(batch["input_ids"])


@kinds("llama", "gpt2 bert gemma2")
def test_a_mask_of_four_axes(kind, rng):
    source, model = pair(kind)
    ids = text_batch(rng)["input_ids"]
    keep = (rng.random((BATCH, 1, LENGTH, LENGTH)) < 0.5) | np.eye(LENGTH, dtype=bool)
    biases = np.where(keep, normal(rng, *keep.shape), np.finfo(np.float32).min)
    assert_same(source, model, {"input_ids": ids, "attention_mask": biases})
    if source.config._attn_implementation == "sdpa":
        assert_same(source, model, {"input_ids": ids, "attention_mask": keep[:1]})
    for wrong in (keep.astype(int), keep[..., 1:], keep[:, 0], keep[:, 0, 0, 1:]):
        with pytest.raises(ConversionError, match="mask"):
            model(ids, attention_mask=wrong)


@slow
def test_a_mask_of_another_dtype_than_the_code_expects_is_refused(rng):
    model = converters.load_model(tiny_model("llama", attn_implementation="eager"))
    with pytest.raises(ConversionError, match="floats that are added"):
        model(text_batch(rng)["input_ids"], attention_mask=np.ones((BATCH, 1, LENGTH, LENGTH), bool))


@kinds("llama", "gpt2 gemma2 roberta t5")
def test_the_number_of_items(kind, rng):
    source, model = pair(kind)
    inputs = inputs_for(source, BY_KIND[kind].task, rng)
    assert_same(source, model, inputs | {"num_items_in_batch": np.array(41)})


@kinds("llama", "gemma2")
def test_kept_logits(kind, rng):
    source, model = pair(kind)
    assert_same_with(source, model, text_batch(rng), logits_to_keep=2)
    assert_same_with(source, model, text_batch(rng) | {"logits_to_keep": np.array([5, 0, 3])})
    with pytest.raises(ConversionError, match="close over a number"):
        nnx.jit(lambda model, count: model(**text_batch(rng), logits_to_keep=count))(model, 2)


@kinds("llama", "gpt2 bert t5 bart gemma2 vit whisper deberta-v2")
def test_hidden_states_and_attention_weights(kind, rng):
    source, model = pair(kind)
    eager = type(source)._from_config(copy.deepcopy(source.config), attn_implementation="eager").eval()
    eager.load_state_dict(source.state_dict())
    inputs = inputs_for(source, BY_KIND[kind].task, rng)
    if kind == "deberta-v2":  # the weights of a query that is padding are arbitrary
        del inputs["attention_mask"]
    expected = eager(**as_tensors(inputs), output_hidden_states=True, output_attentions=True)
    expected = {name: y for name, y in expected.items() if not isinstance(y, transformers.Cache)}
    outputs = nnx.jit(lambda model: model(**inputs, output_hidden_states=True, output_attentions=True))(model)
    assert list(outputs) == list(expected)
    assert_close(list(outputs.values()), jax.tree.map(to_numpy, list(expected.values())), 1e-4)


@slow
def test_hidden_states_of_images_have_their_channels_first(rng):
    source, model = pair("resnet")
    images = normal(rng, BATCH, 3, 40, 56)
    expected = source(torch.tensor(images), output_hidden_states=True).hidden_states
    assert_close(model(images, output_hidden_states=True).hidden_states, list(map(to_numpy, expected)), 1e-4)


def test_hidden_states_follow_edits_and_have_gradients(rng):
    source, model = copy.deepcopy(pair("llama")[0]), nnx.clone(pair("llama")[1])
    for each in (source, model):
        each.model.layers.insert(1, each.model.layers[1])
    source.config.num_hidden_layers = 3
    inputs = text_batch(rng)
    expected = source(**as_tensors(inputs), use_cache=False, output_hidden_states=True).hidden_states
    sum(y.square().mean() for y in expected).backward()

    def loss(model):
        states = model(**inputs, output_hidden_states=True).hidden_states
        return sum((y**2).mean() for y in states), states

    gradients, states = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    assert_close(states, list(map(to_numpy, expected)), 1e-4)
    assert_close(gradients["model"]["embed_tokens"], to_numpy(source.model.embed_tokens.weight.grad), 1e-4)

    model.model.layers[0] = lambda x, **kwargs: x
    assert len(jax.eval_shape(lambda: model(**inputs, output_hidden_states=True)).hidden_states) == 4


@slow
def test_packed_rows_and_whole_masks_are_exported(rng, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    source, model = pair("llama")

    def masked(rng, shape):
        keep = (rng.random((shape[0], 1, shape[1], shape[1])) < 0.5) | np.eye(shape[1], dtype=bool)
        return {"input_ids": text_batch(rng, shape)["input_ids"], "attention_mask": keep}

    for make in (packed_batch, masked):
        converters.export_onnx(model, tmp_path / "model.onnx", example_kwargs=make(rng, (2, 7)))
        batch = make(rng, (3, 12))
        logits = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], batch)
        assert_close(logits, to_numpy(source(**as_tensors(batch), use_cache=False).logits), 1e-4)


def test_a_tuple_is_chosen_at_the_call_too(rng):
    _, model = pair("llama")
    (logits,) = jax.eval_shape(lambda: model(**text_batch(rng), return_dict=False))
    assert logits.shape == (BATCH, LENGTH, VOCABULARY)


@kinds("llama", "gpt2 bert")
def test_the_config_can_be_read(kind, tmp_path):
    source, model = pair(kind)
    converters.save_model(model, tmp_path)
    config = converters.load_model(tmp_path).config
    for name in ("hidden_size", "num_hidden_layers", "num_labels", "id2label", "is_encoder_decoder", "pad_token_id"):
        assert getattr(config, name) == getattr(source.config, name)
    assert getattr(config, "no_such_setting", 5) == 5
    with pytest.raises(ConversionError, match="no effect"):
        config.hidden_size = 3


@kinds("llama", "gpt2 roberta bart marian t5")
@pytest.mark.parametrize("change", [5, pytest.param(-7, marks=slow)])
def test_a_resized_vocabulary(kind, change, rng, tmp_path):
    source, model = pair(kind)[0], nnx.clone(pair(kind)[1])
    size = VOCABULARY + change
    converters.resize_token_embeddings(model, size)
    converters.save_model(model, tmp_path / "saved")
    model = converters.load_model(tmp_path / "saved")
    assert model.config.vocab_size == size
    converters.save_pretrained(model, tmp_path / "back")
    back, loading = type(source).from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(loading.values()), loading
    assert back.config.tie_word_embeddings == source.config.tie_word_embeddings

    # transformers adds a little noise to the mean.
    expected = copy.deepcopy(source)
    expected.resize_token_embeddings(size)
    matrices = [{name: x for name, x in each.state_dict().items() if x.ndim == 2} for each in (back, expected)]
    torch.testing.assert_close(*matrices, rtol=0, atol=1e-3)

    ids = rng.integers(size - 12, size, (BATCH, LENGTH))
    assert_same(back, model, {"input_ids": ids, "labels": ids})


def test_resizing_refuses_what_it_cannot_follow():
    model = nnx.clone(pair("llama")[1])
    with pytest.raises(ConversionError, match="too small"):
        converters.resize_token_embeddings(model, 1)
    converters.add_lora(model, targets="lm_head", rank=2, rngs=nnx.Rngs(0))
    with pytest.raises(ConversionError, match="`lm_head` is adapted"):
        converters.resize_token_embeddings(model, VOCABULARY + 1)
    assert model.model.embed_tokens.embedding.shape == (VOCABULARY, WIDTH)


def test_dynamic_rope_scaling(rng):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    source = tiny_model("llama", rope_parameters=rope, max_position_embeddings=16)
    source(torch.ones(1, 90, dtype=torch.int64))  # after which it remembers that length
    model = converters.load_model(source)
    for length in (9, 40):
        assert_same(source, model, text_batch(rng, (BATCH, length)))


@kinds("llama", "bloom bert bart t5")
def test_an_inner_model_takes_the_flags(kind, rng, tmp_path):
    source, model = pair(kind)
    converters.save_model(model, tmp_path)
    name = "encoder" if kind == "t5" else source.base_model_prefix
    inputs = inputs_for(source, BY_KIND[kind].task, rng)
    del inputs["labels"]
    if kind == "bart":
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :4]
    model = converters.load_model(tmp_path)
    outputs = nnx.jit(lambda model: model[name](**inputs, output_hidden_states=True))(model)
    expected = getattr(source, name)(**as_tensors(inputs), use_cache=False, output_hidden_states=True)
    assert_close(dict(outputs), jax.tree.map(to_numpy, dict(expected)), 1e-4)
    plain = jax.eval_shape(lambda: model[name](**inputs, output_hidden_states=False))
    assert not any(field.endswith("hidden_states") for field in plain)


@slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2_moe", {"output_router_logits": True, "num_experts": 5, "moe_intermediate_size": 16}),
        ("falcon", {}),
        ("falcon", {"alibi": True}),
    ],
)
def test_packed_rows_where_other_code_reads_the_mask(kind, settings, rng):
    source = tiny_model(kind, "CausalLM", **settings)
    model, batch = converters.load_model(source), packed_batch(rng, (4, 17))
    assert_same_with(source, model, batch | {"labels": batch["input_ids"]})
    assert_same_with(source, model, text_batch(rng), logits_to_keep=1)


def test_router_logits_are_chosen_in_the_conversion(rng):
    _, model = pair("llama")
    jax.eval_shape(lambda: model(**text_batch(rng), output_router_logits=False))
    with pytest.raises(ConversionError, match="Pass `output_router_logits=True` to `from_pretrained`"):
        model(**text_batch(rng), output_router_logits=True)


@slow
def test_a_loss_that_is_a_submodule_follows_the_vocabulary(rng):
    source = tiny_model("distilbert", "MaskedLM")
    model = converters.load_model(source)
    converters.resize_token_embeddings(model, VOCABULARY - 7)
    source.resize_token_embeddings(VOCABULARY - 7)
    ids = rng.integers(3, VOCABULARY - 7, (BATCH, LENGTH))
    assert_same(source, model, {"input_ids": ids, "labels": ids})


@slow
def test_a_tied_head_that_comes_after_its_embedding_runs_under_jax_jit(rng):
    source, batch = tiny_model("biogpt", "CausalLM"), text_batch(rng)
    logits = jax.jit(lambda model: model(**batch).logits)(converters.load_model(source))
    assert_close(logits, to_numpy(source(**as_tensors(batch)).logits), 1e-4)
