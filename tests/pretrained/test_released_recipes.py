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
STEPS, RATE, ADAPTER_RATE, BETA = 3, 1e-3, 0.02, 0.1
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


def answers():
    """A chosen and a rejected answer to one question, with labels for the answers alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    question = {"role": "user", "content": "What is 2 + 3?"}
    chats = [[question, {"role": "assistant", "content": text}] for text in ("It is 5.", "It is 7.")]
    ids = np.array(tokenizer.apply_chat_template(chats)["input_ids"])
    return ids, np.where(np.arange(ids.shape[1]) >= ids.shape[1] - 7, ids, -100)


def our_losses(model, compute_loss):
    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(compute_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
        optimizer.update(model, gradients)
        return loss

    optimizer = nnx.Optimizer(model, optax.sgd(ADAPTER_RATE), wrt=nnx.LoRAParam)
    return [step(model, optimizer) for _ in range(STEPS)]


def in_peft(model, base, folder):
    peft = pytest.importorskip("peft")
    converters.save_pretrained(model, folder, adapter=True)
    adapted = peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    return adapted, [weight for weight in adapted.parameters() if weight.requires_grad]


def test_dpo_with_the_adapters_off_for_the_reference(source, base, tmp_path):
    ids, labels = answers()
    model = nnx.clone(base)
    converters.add_lora(model, rank=8, alpha=16, rngs=nnx.Rngs(0))
    theirs, weights = in_peft(model, copy.deepcopy(source), tmp_path)

    def margin_in_torch():
        logits = theirs(torch.tensor(ids)).logits[:, :-1].mT
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(labels[:, 1:]), reduction="none")
        chosen, rejected = -losses.sum(1)
        return chosen - rejected

    def loss_in_torch():
        with theirs.disable_adapter(), torch.no_grad():
            reference = margin_in_torch()
        return -torch.nn.functional.logsigmoid(BETA * (margin_in_torch() - reference))

    def margin(model):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(ids).logits[:, :-1], ids[:, 1:])
        chosen, rejected = -jnp.sum(losses, axis=1, where=labels[:, 1:] != -100)
        return chosen - rejected

    def loss(model):
        return -jax.nn.log_sigmoid(BETA * (margin(model) - margin(nnx.view(model, use_adapters=False))))

    assert_close(our_losses(model, loss), losses_in_torch(loss_in_torch, weights, ADAPTER_RATE), 1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_qlora(base, tmp_path):
    qwix = pytest.importorskip("qwix")
    ids, labels = answers()
    provider = qwix.LoraProvider(module_path=".*_proj", weight_qtype="nf4", tile_size=64, rank=8, alpha=4.0)
    model = qwix.apply_lora_to_model(base, provider, ids[:1, :2], rngs=nnx.Rngs(0))

    def size(model, dtype=None):  # as XLA stores them. `nbytes` counts a whole byte for four bits
        weights = jax.tree.leaves(nnx.state(model.model.layers, nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))))
        types = [jax.ShapeDtypeStruct(x.shape, dtype or x.dtype) for x in weights]
        return jax.jit(lambda x: x).lower(types).compile().memory_analysis().argument_size_in_bytes

    print(f"The base takes {(share := size(model) / size(base, jnp.bfloat16)):.1%} of its size in bfloat16.")
    assert share < 0.3

    converters.save_pretrained(nnx.view(model, use_adapters=False), tmp_path / "rounded")
    rounded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "rounded", dtype=torch.float32)
    assert len(rounded.model.layers[7].mlp.up_proj.weight[5, :64].unique()) <= 16
    theirs, weights = in_peft(model, rounded, tmp_path / "adapter")
    batch = {"input_ids": torch.tensor(ids), "labels": torch.tensor(labels)}
    expected = losses_in_torch(lambda: theirs(**batch).loss, weights, ADAPTER_RATE)
    assert_close(our_losses(model, lambda model: model(ids, labels=labels).loss), expected, 1e-4)
