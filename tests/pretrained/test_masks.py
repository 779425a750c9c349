"""Causal and padding masks reach the kernel as offsets and a boolean mask over the keys, at every size."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from capturing import assert_learns_alike, convert
from parity import assert_close, normal, to_numpy
from tiny_models import BATCH, LENGTH, TARGET_LENGTH, inputs_for, tiny_model

from converters import load_model
from converters.ops import attention as operators
from fusedops.kernels import devices

torch = pytest.importorskip("torch")
zoo = pytest.importorskip("zoo", exc_type=ModuleNotFoundError)
slow = pytest.mark.slow


@pytest.fixture
def calls(monkeypatch):
    """For each call of the kernel: its two offsets, the shapes of its boolean masks, and those of its biases."""
    seen, kernel = [], operators.attention

    def attention(query, key, value, masks, scoring, **options):
        shapes = ([x.shape for x in parts] for parts in (masks.keep, masks.add))
        seen.append((scoring.first_offset, scoring.last_offset, *shapes))
        return kernel(query, key, value, masks, scoring, **options)

    monkeypatch.setattr(operators, "attention", attention)
    return seen


def converted(kind, implementation, rng, dtype=None, **settings):
    pytest.importorskip("transformers")
    source = tiny_model(kind, use_cache=False, attn_implementation=implementation, **settings)
    inputs = inputs_for(source, "", rng)
    inputs = {name: x for name, x in inputs.items() if name not in ("labels", "token_type_ids")}
    if source.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = rng.integers(3, 50, (BATCH, TARGET_LENGTH))
    return source, load_model(source, example_kwargs=inputs, dtype=dtype), inputs


PADDING = [(BATCH, 1, 1, LENGTH)]
CAUSAL, UNMASKED = (None, 0, [], []), (None, None, [], [])
EXPECTED = {
    "llama": [(None, 0, PADDING, [])],
    "gpt2": [(None, 0, PADDING, [])],
    "mistral": [(-3, 0, PADDING, [])],
    "bert": [(None, None, PADDING, [])],
    "distilbert": [(None, None, PADDING, [])],
    "vit": [UNMASKED],
    "whisper": [UNMASKED, CAUSAL, UNMASKED],
    "t5": [
        (None, None, PADDING, [(1, 2, LENGTH, LENGTH)]),
        (None, 0, [], [(1, 2, TARGET_LENGTH, TARGET_LENGTH)]),
        (None, None, PADDING, [(1, 2, TARGET_LENGTH, LENGTH)]),
    ],
}


@pytest.mark.parametrize(
    ("kind", "implementation"),
    [
        pytest.param(kind, implementation, marks=() if (kind, implementation) == ("mistral", "eager") else slow)
        for kind in EXPECTED
        for implementation in ("sdpa", "eager")
        # The kernel cannot add a bias to a finite mask, which T5's eager code does.
        if (kind, implementation) != ("t5", "eager")
    ],
)
def test_the_masks_of_transformers_arrive_as_what_they_are(calls, rng, kind, implementation):
    source, model, inputs = converted(kind, implementation, rng)
    if "attention_mask" in inputs:  # padding on the left leaves a causal query with no key at all
        inputs["attention_mask"] = inputs["attention_mask"][:, ::-1].copy()
    calls.clear()
    logits = jax.jit(lambda inputs: model(**inputs).logits)(inputs)
    assert calls == EXPECTED[kind]
    assert_close(logits, to_numpy(source(**{name: torch.tensor(x) for name, x in inputs.items()}).logits), 1e-4)

    calls.clear()
    jax.eval_shape(lambda inputs: model(**inputs).logits, {k: x for k, x in inputs.items() if k != "attention_mask"})
    assert calls == [(first, last, [], biases) for first, last, _, biases in EXPECTED[kind]]


@slow
def test_a_decoder_that_was_captured_without_a_mask_is_only_causal(calls, rng):
    """transformers then looks in the positions for documents that are packed into one row."""
    pytest.importorskip("transformers")
    model = load_model(tiny_model("llama", use_cache=False), rng.integers(3, 50, (BATCH, LENGTH)))
    for length in (5, 600):
        calls.clear()
        program = jax.jit(lambda ids: model(ids).logits).lower(np.ones((2, length), int)).as_text()
        assert calls == [CAUSAL]
    assert "600x600" not in program


@pytest.mark.parametrize("kind", [pytest.param("llama", marks=slow), "bert"])
def test_a_model_in_bfloat16_reaches_cudnn(monkeypatch, rng, kind):
    monkeypatch.setattr(devices, "cuda_generation", lambda: 9)
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
    _, model, inputs = converted(kind, "sdpa", rng, jnp.bfloat16, hidden_size=16, head_dim=8)
    inputs = {name: x[:, :8] for name, x in inputs.items()}
    for given in ({"input_ids": inputs["input_ids"]}, inputs):
        traced = jax.jit(lambda given: model(**given).logits).trace(given)
        assert "__cudnn" in traced.lower(lowering_platforms=("cuda",)).as_text()


def attend(q, k, v, mask):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)


def triangle_and_padding(self, q, k, v, keep):
    return attend(q, k, v, torch.ones(q.shape[2], k.shape[2]).tril().bool() & keep[:, None, None])


def hidden_by_either(self, q, k, v, keep):
    future = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(2)
    return (q @ k.mT).masked_fill(future | ~keep[:, None, None], -math.inf).softmax(-1) @ v


def filled_where_compared(self, q, k, v, keep):
    queries, keys = torch.arange(q.shape[2]), torch.arange(k.shape[2])
    mask = torch.full((q.shape[2], k.shape[2]), -math.inf).masked_fill(keys < (queries + 1).view(-1, 1), 0)
    return attend(q, k, v, mask[None, None].expand(q.shape[0], 1, -1, -1))


def far_keys_hidden(self, q, k, v, keep):
    distances = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])[None] + 1
    return (q @ k.mT).masked_fill(distances.abs() > 2, -1e9).softmax(-1) @ v


def chosen_with_a_bias(self, q, k, v, keep):
    mask = keep[:, None, None].expand(-1, 1, q.shape[2], -1)
    return attend(q, k, v, torch.where(mask, q[:1, :, :, :1] * k[:1, :, None, :, 0], -1e30))


HAND_WRITTEN = {
    triangle_and_padding: (None, 0, [(2, 1, 1, 7)], []),
    hidden_by_either: (None, 1, [(2, 1, 1, 7)], []),
    filled_where_compared: (None, 0, [], []),
    far_keys_hidden: (-1, 3, [], []),
    chosen_with_a_bias: (None, None, [(2, 1, 1, 7)], [(1, 3, 5, 7)]),
}


def example(rng, queries, keys):
    keep = np.arange(keys)[None] < np.array([[keys], [max(keys - 3, 1)]])
    return normal(rng, 2, 3, queries, 4), normal(rng, 2, 3, keys, 4), normal(rng, 2, 3, keys, 6), keep


@pytest.mark.parametrize("form", ["traced", pytest.param("exported", marks=slow)])
@pytest.mark.parametrize("code", HAND_WRITTEN)
def test_a_mask_that_is_written_by_hand_arrives_as_what_it_is(calls, rng, code, form):
    source = zoo.Function(code)
    model = convert(source, example(rng, 8, 9), form)
    calls.clear()
    assert_learns_alike(source, model, *example(rng, 5, 7), steps=1)
    assert calls == [HAND_WRITTEN[code]]


def random_mask(rng):
    """Code that combines comparisons of positions, triangles and padding at random."""
    bounds, (first, second), (join, other_join) = rng.integers(-3, 4, 3).tolist(), rng.choice(6, 2), rng.choice(3, 2)
    compare = [torch.le, torch.lt, torch.ge, torch.gt][rng.integers(4)]
    joins = [torch.logical_and, torch.logical_or, lambda x, y: x & ~y]

    def code(self, q, k, v, keep):
        rows, columns = torch.arange(q.shape[2])[:, None], torch.arange(1, k.shape[2] + 1)[None]
        ones = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
        terms = [
            compare(rows + bounds[0], columns),
            compare(columns - rows, bounds[1]),
            compare((rows - columns).abs(), bounds[2]),
            ones.tril(bounds[0]),
            ones.triu(bounds[1]),
            compare(rows, 0).expand(-1, k.shape[2]),
        ]
        mask = joins[other_join](joins[join](terms[first], terms[second]), keep[:, None, None])
        added = torch.zeros(2, 1, q.shape[2], k.shape[2]).masked_fill(mask, -3.0)
        return (q @ k.mT).masked_fill(mask, -20.0).softmax(-1) @ v, (q @ k.mT + added).softmax(-1) @ v, mask * 1.0

    return code


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=slow if seed > 3 else ()) for seed in range(40)])
def test_any_mask_gives_pytorchs_results(seed):
    rng = np.random.default_rng(seed)
    source = zoo.Function(random_mask(rng))
    model = convert(source, example(rng, 8, 9), "traced")
    for queries, keys in ((6, 7), (1, 5)):
        inputs = example(rng, queries, keys)
        expected = source(*map(torch.tensor, inputs))
        assert_close(jax.jit(lambda *x: model(*x))(*inputs), list(map(to_numpy, expected)), 1e-5)
