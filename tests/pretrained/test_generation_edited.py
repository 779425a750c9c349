"""Every edit takes effect in `generate`: with the cache if that gives the same, and with a warning if not."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tiny_models import VOCABULARY, WIDTH, tiny_model

from converters import ConversionError, ConversionWarning, generate, load_model, quantize
from converters.generation.cached_model import unknown_modules
from converters.model.interface import source_of

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from converters.frontends.torch import exported_cached  # noqa: E402
from converters.frontends.torch.live import exporting  # noqa: E402

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error:.*without a cache")

NEW = 6
IDS = np.random.default_rng(0).integers(3, VOCABULARY, (2, 5))


def llama():
    torch.manual_seed(0)
    return tiny_model("llama", num_hidden_layers=3, initializer_range=0.4, tie_word_embeddings=True)


@functools.cache
def _converted():
    source = llama()
    return source, load_model(source)


@pytest.fixture
def source():
    return copy.deepcopy(_converted()[0])


@pytest.fixture
def model():
    return nnx.clone(_converted()[1])


def tokens(model):
    return generate(model, IDS, max_new_tokens=NEW, eos_token_id=None, pad_token_id=None)


def their_tokens(source):
    """Without transformers' cache, which goes by the numbers that the layers had at first."""
    ids = torch.tensor(IDS)
    for _ in range(NEW):
        ids = torch.cat([ids, source(ids, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    return ids.numpy()


def assert_edit_takes_effect(model, source):
    source.config.num_hidden_layers = len(source.model.layers)
    expected = their_tokens(source)
    assert not np.array_equal(expected, their_tokens(_converted()[0]))
    np.testing.assert_array_equal(tokens(model), expected)


def rearrange(layers):
    del layers[1]
    layers[0], layers[1] = layers[1], layers[0]
    layers.extend([layers[0], copy.deepcopy(layers[1])])


def test_layers_are_deleted_swapped_and_repeated(model, source):
    rearrange(model.model.layers)
    rearrange(source.model.layers)
    assert not unknown_modules(model, source_of(model).pretrained.decoding_step)  # so it costs no check
    assert_edit_takes_effect(model, source)


class Doubled(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, **kwargs):
        return 2 * self.inner(x, **kwargs) - x


@slow
def test_a_wrapped_block_and_a_function_use_the_cache(model, source):
    model.model.layers[1] = Doubled(model.model.layers[1])
    source.model.layers[1].register_forward_hook(lambda _, args, y: 2 * y - args[0])
    model.model.layers[0].mlp.act_fn, source.model.layers[0].mlp.act_fn = jnp.tanh, torch.nn.Tanh()
    assert_edit_takes_effect(model, source)


def with_earlier_tokens(x):
    return x.cumsum(1)


def mixing_late(x):
    """Only from the ninth token on, which a trial on a short text would miss."""
    return x * (1 - 9 * (x.cumsum(1) * 0 + 1).cumsum(1).clip(8, 9) + 72)


@slow
@pytest.mark.parametrize("mix", [with_earlier_tokens, mixing_late])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_module_that_mixes_tokens_runs_without_the_cache(model, source, mix, is_jitted):
    model.model.layers[2].mlp.act_fn = mix
    source.model.layers[2].mlp.act_fn.forward = mix
    with pytest.warns(ConversionWarning, match="without a cache.*`model.layers.2.mlp.act_fn`"):
        generated = np.asarray((nnx.jit(tokens) if is_jitted else tokens)(model))
    np.testing.assert_array_equal(generated, their_tokens(source))


class OwnAttention(nnx.Module):
    def __call__(self, hidden_states, attention_mask, **_):
        x = hidden_states[:, :, None]
        return jax.nn.dot_product_attention(x, x, x, mask=attention_mask)[:, :, 0], None


@slow
def test_a_users_attention_runs_without_the_cache(model, source):
    def attend(hidden_states, **_):
        return torch.nn.functional.scaled_dot_product_attention(*[hidden_states] * 3, is_causal=True), None

    model.model.layers[0].self_attn, source.model.layers[0].self_attn.forward = OwnAttention(), attend
    with pytest.warns(ConversionWarning, match="without a cache.*self_attn"):
        assert_edit_takes_effect(model, source)


@slow
def test_a_module_that_sees_later_tokens_is_refused(model):
    model.model.norm = lambda x: x - x.mean(1, keepdims=True)
    with pytest.raises(ConversionError, match=r"`model\.norm` lets tokens see later ones"):
        tokens(model)


@slow
def test_a_quantised_model_uses_the_cache(model):
    rounded = quantize(model, [IDS])
    generated = tokens(rounded)
    logits = nnx.jit(lambda model: model(generated[:, :-1]).logits)(rounded)
    np.testing.assert_array_equal(generated[:, -NEW:], logits[:, -NEW:].argmax(-1))


@slow
def test_a_new_output_layer_is_used_with_the_cache(model, source):
    model.lm_head = nnx.Linear(WIDTH, VOCABULARY, use_bias=False, rngs=nnx.Rngs(0))
    source.lm_head.weight = torch.nn.Parameter(torch.tensor(np.array(model.lm_head.kernel[...].T)))
    assert_edit_takes_effect(model, source)


@slow
def test_equal_blocks_are_traced_once_in_each_export(monkeypatch):
    export, counts = exporting._export, []

    def counting(*args):
        counts.append(None)
        exported = export(*args)
        counts[-1] = str(exported.program.graph).count("aten.scaled_dot_product_attention")
        return exported

    monkeypatch.setattr(exporting, "_export", counting)
    load_model(llama())
    assert counts == [1, 1, 1]


@slow
def test_a_step_that_cannot_be_converted_leaves_the_model_as_it_is(model, source, monkeypatch):
    monkeypatch.setattr(exported_cached, "missing_operator", lambda node: "new" if "cached" in node.op else None)
    without_cache = load_model(source)
    assert jax.tree.structure(nnx.to_pure_dict(nnx.state(without_cache))) == jax.tree.structure(
        nnx.to_pure_dict(nnx.state(model))
    )
    with pytest.warns(ConversionWarning, match="without a cache.*the operator `new`"):
        np.testing.assert_array_equal(tokens(without_cache), their_tokens(source))
