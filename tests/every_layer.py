"""One of each class that `save_model` stores, with options that are not the defaults, and a way to run each.

`scripts/make_saved_fixture.py` saves these with a released version. Add to them freely, but change none.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import fusedops
from converters import add_lora, load_weights
from converters.saving.storable import MODULES
from fusedops import Ragged, mmdnn

WIDTH = 6


def build(rng):
    """By name. Every weight and statistic is random."""
    rngs = {"rngs": nnx.Rngs(0)}
    exact = {"precision": jax.lax.Precision.HIGHEST, "dtype": jnp.float32, **rngs}
    ours = {"implementation": "reference", **exact}
    stacked = {"num_layers": 2, "bidirectional": True, "batch_first": False, "dropout_rate": 0.25, **ours}
    norm = {"epsilon": 0.3, "use_fast_variance": False, **rngs}
    fluid = {"reverse": True, **exact}
    encoder = {"padding_id": 3, "scale": 0.7, "output_scale": 1.5, **ours}
    matching = {"dim_t": 2, "output_channel": 3, "topks": (1, 2), "kernel_size": (3, 2)}
    table = nnx.Embed(9, WIDTH, **rngs)
    layers = {
        "linear": nnx.Linear(WIDTH, 3, use_bias=False, param_dtype=jnp.bfloat16, **exact),
        "conv": nnx.Conv(
            WIDTH, 4, 2, 2, padding="CIRCULAR", kernel_dilation=2, feature_group_count=2, use_bias=False, **exact
        ),
        "masked_conv": nnx.Conv(
            WIDTH, 2, 2, padding=[(1, 2)], input_dilation=2, mask=jnp.ones((2, WIDTH, 2)).at[0, 1].set(0), **rngs
        ),
        "transposed": nnx.ConvTranspose(
            WIDTH, 4, 3, 2, padding="VALID", kernel_dilation=2, transpose_kernel=True, use_bias=False, **exact
        ),
        "padded_conv": MODULES["PaddedConv"](WIDTH, 3, 2, padding="VALID", margins=((2, 1),), mode="reflect", **rngs),
        "stock_embed": nnx.Embed(9, 4, dtype=jnp.float16, **rngs),
        "embed": MODULES["Embed"](9, 4, padding_idx=2, **rngs),
        "stock_batch_norm": nnx.BatchNorm(5, axis=1, momentum=0.6, use_bias=False, **norm),
        "layer_norm": nnx.LayerNorm(5, reduction_axes=(1, 2), feature_axes=1, use_bias=False, **norm),
        "rms_norm": nnx.RMSNorm(5, reduction_axes=1, feature_axes=1, **norm),
        "group_norm": nnx.GroupNorm(WIDTH, None, group_size=2, use_scale=False, **norm),
        "instance_norm": nnx.InstanceNorm(5, feature_axes=1, use_scale=False, **norm),
        "batch_norm": fusedops.BatchNorm(5, axis=1, epsilon=0.3, use_bias=False, momentum=0.6, unbiased=False),
        "static_batch_norm": fusedops.StaticBatchNorm(5, axis=1, epsilon=0.3, use_scale=False, dtype=jnp.float32),
        "sequential": nnx.Sequential(
            nnx.Dropout(0.4, broadcast_dims=(1,), rng_collection="noise", **rngs), nnx.gelu, MODULES["Identity"]()
        ),
        "attention": fusedops.MultiHeadAttention(
            WIDTH, 3, kdim=4, vdim=2, use_bias=False, add_bias_kv=True, add_zero_attn=True, dropout_rate=0.25,
            batch_first=False, **ours
        ),
        "lstm": fusedops.LSTM(WIDTH, 4, proj_size=3, use_bias=False, **stacked),
        "gru": fusedops.GRU(WIDTH, 4, reset_after=False, **stacked),
        "simple": fusedops.SimpleRNN(WIDTH, 4, activation="relu", **stacked),
        "fluid_gru": MODULES["FluidGRU"](None, 2, origin_mode=True, activations=("tanh", "relu"), **fluid),
        "fluid_lstm": MODULES["FluidLSTM"](WIDTH, 3, peepholes=True, activations=("tanh", "relu", "identity"), **fluid),
        "grnn": mmdnn.GRNN(WIDTH, 4, reverse=True, **ours),
        "search_attention": mmdnn.SearchAttention(WIDTH, scale=0.7, output_scale=1.5, **ours),
        "match": mmdnn.MatchConvTopk(WIDTH, **matching, **ours),
        "merge": mmdnn.MergeAll(
            WIDTH, WIDTH, hidden_size=3, fc_sizes=(4, 5, 2), fc1_inputs=("fc0", "grnn_rv", "grnn_fw"), **ours
        ),
        "encoder": mmdnn.BidEmbAtt(table, **encoder),
        "recurrent_encoder": mmdnn.BidEmbGrnnAtt(table, hidden_size=4, reverse_first=True, align_ends=True, **encoder),
        "second_encoder": mmdnn.BidEmbGrnnAtt2(table, hidden_size=3, reverse_first=True, align_ends=True, **encoder),
        "matcher": mmdnn.MMDNN(
            9, 4, hidden_size=3, padding_id=2, scale=0.7, merge_size=2, fc_sizes=(4, 3, 2), **matching, **ours
        ),
    }  # fmt: skip
    layers["plain_conv"] = nnx.Conv(WIDTH, 4, 2, 2, **rngs)
    for name in ("linear", "plain_conv", "padded_conv", "embed", "stock_embed"):
        layers[f"adapted_{name}"] = nnx.clone(layers[name])
        add_lora(layers[f"adapted_{name}"], rank=2, alpha=3, targets=".*", **rngs)
    layers["stock_lora"] = nnx.LoRA(WIDTH, 2, 4, base_module=nnx.Linear(WIDTH, 4, **rngs), **rngs)
    layers["stock_lora_linear"] = nnx.LoRALinear(WIDTH, 4, lora_rank=3, use_bias=False, **rngs)
    factors = (nnx.LoRAParam(jnp.zeros(shape)) for shape in ((WIDTH, 2), (2, 3)))
    layers["low_rank"] = MODULES["LowRank"](*factors, lora_alpha=3.0, transposed=True)
    layers["tied_linear"] = MODULES["TiedLinear"](WIDTH, 4, use_bias=False, **exact)
    layers["adapted_tied_linear"] = nnx.clone(layers["tied_linear"])
    add_lora(layers["adapted_tied_linear"], rank=2, alpha=3, targets=".*", **rngs)
    layers["fast_layer_norm"] = MODULES["LayerNorm"](WIDTH, use_bias=False, **norm)
    layers["lean_rms_norm"] = MODULES["RMSNorm"](WIDTH, **norm)
    layers["fast_dropout"] = MODULES["Dropout"](0.4, **rngs)
    layers["fast_transposed"] = MODULES["ConvTranspose"](
        WIDTH, 4, 3, 2, padding=[(1, 2)], transpose_kernel=True, **exact
    )
    for _, node in nnx.iter_graph(layers):
        if isinstance(node, nnx.Param | nnx.BatchStat):
            low, high = (0.5, 1.5) if isinstance(node, nnx.BatchStat) else (-1, 1)
            node.set_value(jnp.asarray(rng.uniform(low, high, node.shape), node.dtype))

    # This one remembers a checkpoint: a weight under weight norm, and a tensor that it did not use.
    layers["loaded"] = nnx.Linear(WIDTH, 2, **rngs)
    shapes = {"weight_g": (2, 1), "weight_v": (2, WIDTH), "bias": (2,), "step": ()}
    checkpoint = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    load_weights(layers["loaded"], checkpoint, framework="torch", strict=False)
    return layers


def run(name, layer):
    """Its outputs in eval mode. For a batch norm, also those in training, and its statistics after that."""
    rng = np.random.default_rng(0)
    x, tokens = rng.standard_normal((3, 5, WIDTH), np.float32), rng.integers(9, size=(3, 5))
    sequences, ids, other_ids = Ragged(x, [5, 2, 3]), Ragged(tokens, [5, 2, 3]), Ragged(tokens[::-1], [4, 3, 3])
    inputs = {
        **dict.fromkeys(["stock_embed", "embed", "adapted_embed", "adapted_stock_embed"], (tokens,)),
        **dict.fromkeys(["fluid_gru", "fluid_lstm", "grnn", "search_attention"], (sequences,)),
        **dict.fromkeys(["encoder", "recurrent_encoder", "second_encoder"], (ids, other_ids)),
        "attention": (x, x[..., :4], x[..., :2]),
        "match": (sequences, Ragged(x[::-1], [4, 3, 3])),
        "merge": ([x[:, 0]], [sequences]),
        "matcher": (ids, other_ids) * 3,
        "low_rank": (x, np.zeros((3, 5, 3), np.float32)),
    }.get(name, (x,))

    def outputs(layer):
        layer.eval()
        results = [layer(*jax.tree.map(jnp.asarray, inputs))]
        if name.endswith("batch_norm"):
            layer.train()
            results += [layer(x), layer.mean[...], layer.var[...]]
        return jax.tree.leaves(results)

    return nnx.jit(outputs)(nnx.clone(layer))
