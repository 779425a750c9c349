"""Tiny models that each release converts, saves and trains, for the next ones to open.

`scripts/make_saved_fixture.py` runs this file with the release's own `converters`, so it uses only public names.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import converters

IDS = np.array([[3, 9, 4, 7, 5], [8, 6, 10, 3, 4]])
FEATURES = np.random.default_rng(1).normal(size=(3, 5, 8)).astype(np.float32)
ADAM = optax.adam(1e-2, eps=1e-3)  # a smaller `eps` would turn the rounding of a zero gradient into a whole step

_SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES |= {"max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
PRETRAINED = {
    "gpt2": ("GPT2LMHeadModel", {}),
    "llama": ("LlamaForCausalLM", {"intermediate_size": 12, "tie_word_embeddings": True}),
    "opt": ("OPTForCausalLM", {"ffn_dim": 12, "word_embed_proj_dim": 8}),
    "bert": ("BertForMaskedLM", {"intermediate_size": 12}),
}
PRETRAINED |= {f"{case}_adapters": PRETRAINED[case] for case in ("gpt2", "bert")}  # only their adapters are trained
TARGETS = {"gpt2_adapters": ["c_attn", "c_fc"], "bert_adapters": ["query"], "adapted": ["qkv", "to_k", "proj"]}
CASES = [
    *PRETRAINED,
    "attention",
    "adapted",
    "traced",
    "unpacked",
    "functional",
    "shared",
    "noisy",
    "complex",
    "half",
    "paddle",
]


def source_of(case):
    """The model in its own framework, with weights that depend on no framework's random numbers."""
    rng = np.random.default_rng(0)
    if case == "paddle":
        import earlier_paddle

        source = earlier_paddle.Attention()
        for _, weight in sorted(source.named_parameters()):
            weight.set_value(rng.normal(0, 0.4, weight.shape).astype(np.float32))
        source.eval()
        return source

    import earlier_torch
    import torch

    if case in PRETRAINED:
        import transformers

        cls = getattr(transformers, PRETRAINED[case][0])
        source = cls(cls.config_class(**_SIZES, **PRETRAINED[case][1]))
    else:
        source = earlier_torch.MODELS[case]()
    for _, weight in sorted(source.named_parameters()):
        values = rng.normal(0, 0.4, weight.shape)
        weight.data.copy_(
            torch.tensor(values + 1j * rng.normal(0, 0.4, weight.shape) if weight.is_complex() else values)
        )
    return source.eval()


def inputs_of(case):
    return IDS if case in PRETRAINED else FEATURES


def convert(case, source):
    if case == "paddle":
        import paddle

        model = converters.load_model(source, paddle.to_tensor(FEATURES))
    elif case in PRETRAINED:
        model = converters.load_model(source)
    else:
        import torch

        x = torch.tensor(FEATURES)
        model = (
            converters.load_model(torch.jit.trace(source, x)) if case == "traced" else converters.load_model(source, x)
        )
    if case in TARGETS:
        converters.add_lora(model, rank=3, alpha=5, targets=TARGETS[case], rngs=nnx.Rngs(0))
    return model


def output_of(model, x):
    y = model(x)
    return y["logits"] if hasattr(y, "keys") else y


def loss_of(model, x):
    y = output_of(model, x).astype(jnp.float32)
    return jnp.mean((y - jnp.sin(jnp.arange(y.size).reshape(y.shape))) ** 2)


def optimizer_for(case, model):
    return nnx.Optimizer(model, ADAM, wrt=nnx.LoRAParam if case.endswith("_adapters") else nnx.Param)


@nnx.jit
def train_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, optimizer.wrt))(model, x)
    optimizer.update(model, gradients)
    return loss


def arrays_of(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.result_type(x.dtype, np.float32)), tree)
