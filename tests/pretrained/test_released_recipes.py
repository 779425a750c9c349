"""One conversion of a released chat model serves the jobs of `docs/recipes.md`, step for step as in PyTorch."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from parity import assert_close, to_numpy

import converters

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, RATE = 3, 1e-3
CHATS = [("Name a colour.", "<think>Any will do.</think>Blue."), ("What is 2 + 3?", "<think>Add.</think>It is 5.")]


@pytest.fixture(scope="module")
def source():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False)


@pytest.fixture(scope="module")
def base():
    return converters.from_pretrained(NAME)


def losses_in_torch(compute_loss, weights, rate):
    optimizer, losses = torch.optim.SGD(weights, rate), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := compute_loss()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.01
    return losses


def test_packed_chats_with_new_tokens(source, base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]}, False)
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in CHATS]
    rows = [{"input_ids": tokenizer.apply_chat_template(chat)["input_ids"]} for chat in chats]
    batch = dict(transformers.DataCollatorWithFlattening(return_tensors="np")(rows))
    assert batch["input_ids"].max() == len(tokenizer) - 1 > base.config.vocab_size

    model, source = nnx.clone(base), copy.deepcopy(source)
    converters.resize_token_embeddings(model, len(tokenizer))
    source.resize_token_embeddings(len(tokenizer))
    with torch.no_grad():  # without the noise that transformers adds to their mean
        source.lm_head.weight[-2:] = source.lm_head.weight[:-2].mean(0)
    tensors = {name: torch.tensor(x) for name, x in batch.items()}
    expected = losses_in_torch(lambda: source(**tensors).loss, source.parameters(), RATE)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: model(**batch).loss)(model)
        optimizer.update(model, gradients)
        return loss

    optimizer = nnx.Optimizer(model, optax.sgd(RATE), wrt=nnx.Param)
    assert_close([step(model, optimizer) for _ in range(STEPS)], expected, 1e-4)
    converters.save_pretrained(model, tmp_path)
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert back.lm_head.weight is back.model.embed_tokens.weight
    torch.testing.assert_close(back.state_dict(), source.state_dict(), rtol=0, atol=1e-5)


def test_a_soft_prompt(source, base):
    ids = np.random.default_rng(0).integers(100, 2000, (2, 9))
    labels = np.pad(ids, ((0, 0), (4, 0)), constant_values=-100)
    theirs = source.model.embed_tokens(torch.arange(300, 304)).detach().requires_grad_()
    prompt = to_numpy(theirs)

    def loss_in_torch():
        embeddings = torch.cat([theirs.expand(2, -1, -1), source.model.embed_tokens(torch.tensor(ids))], 1)
        return source(inputs_embeds=embeddings, labels=torch.tensor(labels)).loss

    @jax.jit
    @jax.value_and_grad
    def loss(prompt, model):
        embeddings = jnp.concatenate([jnp.stack([prompt, prompt]), model.model.embed_tokens(ids)], 1)
        return model(inputs_embeds=embeddings, labels=labels).loss

    for expected in losses_in_torch(loss_in_torch, [theirs], 10 * RATE):
        value, gradient = loss(prompt, base)
        assert_close(value, expected, 1e-4)
        prompt = prompt - 10 * RATE * gradient
    assert_close(prompt, to_numpy(theirs), 1e-4)
