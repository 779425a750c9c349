"""Qwix on converted models. PyTorch gets the weights as Qwix rounds them, and the adapters through PEFT."""

import copy
import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from parity import assert_close, normal, randomize, to_numpy
from tiny_models import BY_KIND, inputs_for, tiny_model

import converters
from converters import ConversionError, ConversionWarning, export_weights, load_model, save_pretrained, trainable

torch, transformers, peft, qwix = map(pytest.importorskip, ("torch", "transformers", "peft", "qwix"))
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:peft")
slow = pytest.mark.slow

IDS = np.array([[5, 8, 13, 21], [3, 4, 7, 11]])
FACTORS = nnx.DiffState(0, nnx.LoRAParam)


@functools.cache
def _converted(kind, **options):
    torch.manual_seed(0)
    source = tiny_model(kind, **({"num_hidden_layers": 2} if kind == "llama" else {}))
    return source, load_model(source, **options)


def converted(kind, **options):
    source, model = _converted(kind, **options)
    return copy.deepcopy(source), model


def rounded(weight, qtype, tile_size=None, inputs_axis=-1):
    """Each output has its own scale, or one for each tile of its inputs."""
    weight = jnp.asarray(to_numpy(weight))
    axis = inputs_axis % weight.ndim
    others, tiles = [other for other in range(weight.ndim) if other != axis], tile_size and {axis: tile_size}
    quantized = qwix.quantize(weight, qtype, channelwise_axes=others, tiled_axes=tiles)
    return torch.tensor(np.asarray(qwix.dequantize(quantized)))


def round_products(source, qtype, tile_size=None):
    """Returns how many weights it has rounded."""
    tables = {id(layer.weight) for layer in source.modules() if isinstance(layer, torch.nn.Embedding)}
    count = 0
    for layer in source.modules():
        for weight in layer.parameters(recurse=False):
            if weight.ndim > 1 and id(weight) not in tables:
                weight.data = rounded(weight, qtype, tile_size, 0 if type(layer).__name__ == "Conv1D" else -1)
                count += 1
    return count


def call(source, inputs):
    return source(**{name: torch.tensor(x) for name, x in inputs.items()})


def logits(model, inputs):
    return nnx.jit(lambda model: model(**inputs).logits)(model)


def with_lora(model, inputs, rng, **rule):
    provider = qwix.LoraProvider(**{"module_path": ".*", "rank": 3, "alpha": 5.0} | rule)
    model = qwix.apply_lora_to_model(model, provider, **inputs, rngs=nnx.Rngs(0))
    state = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: x + rng.uniform(-0.1, 0.1, x.shape).astype(x.dtype), state))
    return model


def quantized(model, *inputs, **rule):
    return qwix.quantize_model(model, qwix.PtqProvider([qwix.QuantizationRule(**rule)]), *inputs)


def count_integers(model):
    return sum(path[-1] == "qvalue" for path, _ in nnx.to_flat_state(nnx.state(model)))


@slow
@pytest.mark.parametrize(
    ("kind", "qtype", "tile_size"),
    [("gpt2", "int8", None), ("mixtral", "int4", 8), ("t5", "nf4", 4)],
)
def test_weights_are_quantised_generate_and_come_home(tmp_path, rng, kind, qtype, tile_size):
    source, plain = converted(kind)
    inputs = inputs_for(source, BY_KIND[kind].task, rng)
    provider = qwix.PtqProvider([qwix.QuantizationRule(weight_qtype=qtype, tile_size=tile_size)])
    model = qwix.quantize_model(plain, provider, **inputs)
    assert count_integers(model) == round_products(source, qtype, tile_size)
    assert not count_integers(plain)
    assert_close(logits(model, inputs), to_numpy(call(source, inputs).logits))
    expected = source.generate(torch.tensor(IDS), attention_mask=torch.ones(IDS.shape, dtype=int), max_new_tokens=5)
    np.testing.assert_array_equal(converters.generate(model, IDS, max_new_tokens=5), expected)
    save_pretrained(model, tmp_path)
    torch.testing.assert_close(type(source).from_pretrained(tmp_path).state_dict(), source.state_dict())
    assert "parameters" in repr(model)


@pytest.mark.parametrize(
    ("kind", "qtype", "options"),
    [
        ("gpt2", "nf4", {}),
        pytest.param("llama", "int4", {"remat": True}, marks=slow),
        pytest.param("mixtral", "int8", {}, marks=slow),
        pytest.param("bert", None, {}, marks=slow),
    ],
)
def test_lora_trains_as_peft_does_on_the_rounded_base(tmp_path, rng, kind, qtype, options):
    source, plain = converted(kind, **options)
    inputs = inputs_for(source, BY_KIND[kind].task, rng)
    model = with_lora(plain, inputs, rng, weight_qtype=qtype)
    if qtype:
        round_products(source, qtype)
    assert_close(logits(nnx.view(model, use_adapters=False), inputs), to_numpy(call(source, inputs).logits))
    save_pretrained(model, tmp_path / "before", adapter=True)
    source = peft.PeftModel.from_pretrained(source, tmp_path / "before", is_trainable=True).eval()
    assert not source.peft_config["default"].modules_to_save
    expected = call(source, inputs).loss
    expected.backward()
    torch.optim.SGD([weight for weight in source.parameters() if weight.requires_grad], lr=0.1).step()

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: model(**inputs).loss, argnums=FACTORS)(model)
        optimizer.update(model, gradients)
        return loss

    assert_close(step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.LoRAParam)), to_numpy(expected))
    if source.can_generate():
        tokens = source.generate(torch.tensor(IDS), attention_mask=torch.ones(IDS.shape, dtype=int), max_new_tokens=3)
        np.testing.assert_array_equal(converters.generate(model, IDS, max_new_tokens=3), tokens)
    merged = {name: to_numpy(x) for name, x in source.merge_and_unload().state_dict().items()}
    assert_close(export_weights(model, "torch"), merged)


def test_nothing_of_qwix_is_dropped_in_silence(tmp_path, rng):
    _, plain = converted("gpt2")
    model = with_lora(plain, {"input_ids": IDS}, rng, weight_qtype="int8")
    assert all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(nnx.state(model, trainable)))
    with pytest.raises(ConversionError, match="rules of Qwix"):
        converters.save_model(model, tmp_path)
    with pytest.raises(ConversionError, match="call of the whole model"):
        model.transformer.h[0].mlp(np.ones((1, 2, 24), np.float32))
    with pytest.raises(ConversionError, match="knows its scale"):
        export_weights(model.transformer, "torch")
    with pytest.raises(ConversionError, match="Qwix has quantised"):
        converters.add_lora(model, rank=2, rngs=nnx.Rngs(0))

    with pytest.warns(ConversionWarning, match="c_attn`, whose rank is one of the layer's sizes"):
        with_lora(plain, {"input_ids": IDS}, rng, weight_qtype="int8", module_path=".*c_attn", rank=24)

    before = model(IDS).logits
    converters.merge_lora(model)
    converters.save_model(model, tmp_path / "saved")
    assert_close(load_model(tmp_path / "saved")(IDS).logits, before)
    # Those weights are no longer the checkpoint's, which quantising them again must not hide.
    with pytest.raises(ConversionError, match="own weights have been trained too"):
        save_pretrained(with_lora(model, {"input_ids": IDS}, rng, weight_qtype="int8"), tmp_path, adapter=True)


@slow
def test_adapters_from_peft_train_on_a_quantised_base(tmp_path, rng):
    source = peft.get_peft_model(converted("llama")[0], peft.LoraConfig(r=2, use_dora=True, init_lora_weights=False))
    model = quantized(load_model(source.eval()), IDS, module_path=".*proj", weight_qtype="int4")
    for name, weight in source.named_parameters():
        if name.endswith(("proj.weight", "proj.base_layer.weight")):
            weight.data = rounded(weight, "int4")
    source(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    gradients = nnx.jit(nnx.grad(lambda model: model(IDS, labels=IDS).loss, argnums=nnx.DiffState(0, trainable)))(model)
    theirs = source.get_base_model().model.layers[0].self_attn.v_proj.lora_A["default"].weight.grad
    assert_close(gradients["model"]["layers"]["0"]["self_attn"]["v_proj"]["lora_a"], to_numpy(theirs).T)
    save_pretrained(model, tmp_path, adapter=True)
    assert peft.load_peft_weights(tmp_path).keys() == peft.get_peft_model_state_dict(source).keys()


@slow
def test_weights_are_quantised_without_a_call_on_real_arrays():
    """As Qwix advises for large models."""
    _, plain = converted("llama")
    abstract = nnx.eval_shape(lambda model: quantized(model, IDS, weight_qtype="int4"), plain)
    weights = qwix.quantize_params(nnx.to_pure_dict(nnx.state(plain, nnx.Param)), abstract)
    nnx.update(abstract, weights, nnx.state(plain, nnx.Not(nnx.Param)))
    assert_close(logits(abstract, {"input_ids": IDS}), quantized(plain, IDS, weight_qtype="int4")(IDS).logits)


@slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_model_is_quantised_and_adapted(axis_type):
    def tuned(model):
        model = with_lora(model, {"input_ids": IDS}, np.random.default_rng(0), weight_qtype="nf4", tile_size=4)
        return logits(model, {"input_ids": IDS}), export_weights(model, "torch")

    source, plain = converted("gpt2")
    expected = tuned(plain)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])):
        assert_close(tuned(load_model(source, sharding=mesh)), expected)


@slow
@jax.numpy_rank_promotion("allow")
def test_written_source_works_with_qwix(tmp_path, rng):
    source, plain = converted("llama")
    converters.export_flax(plain, tmp_path)
    written = runpy.run_path(str(tmp_path / "model.py"))["load"]()
    inputs = {"input_ids": IDS, "labels": IDS}
    rule = {"weight_qtype": "int4", "tile_size": 8}
    models = [with_lora(model, inputs, np.random.default_rng(0), **rule) for model in (plain, written)]
    nnx.update(models[1], nnx.state(models[0], nnx.LoRAParam))
    assert count_integers(models[1]) == round_products(source, "int4")
    step = nnx.jit(nnx.value_and_grad(lambda model: model(**inputs).loss, argnums=FACTORS))
    assert_close(*(jax.tree.leaves(step(model)) for model in models))
    assert_close(*(export_weights(model, "torch") for model in models))
    converters.export_flax(models[0], tmp_path)
    assert_close(runpy.run_path(str(tmp_path / "model.py"))["load"]()(IDS).logits, models[0](IDS).logits)


@slow
def test_convolutions_are_quantised_as_those_of_flax(rng):
    source = randomize(torch.nn.Sequential(torch.nn.Conv1d(4, 6, 3), torch.nn.ReLU(), torch.nn.Conv1d(6, 5, 2)), rng)
    x = normal(rng, 2, 4, 9)
    model = load_model(torch.jit.trace(source, torch.tensor(x)))
    stock = nnx.Sequential(*(nnx.clone(layer) if isinstance(layer, nnx.Conv) else nnx.relu for layer in model))
    stock.set_attributes(conv_general_dilated=jax.lax.conv_general_dilated)
    rule = {"weight_qtype": "int8", "act_qtype": "int8"}
    assert_close(quantized(model, x, **rule)(x), quantized(stock, x.mT, **rule)(jnp.asarray(x.mT)).mT)
    with pytest.warns(ConversionWarning, match="leaves `0`.* unchanged"):
        assert_close(quantized(model, x, weight_qtype="int8")(x), model(x))

    adapted = qwix.apply_lora_to_model(model, qwix.LoraProvider(rank=2, alpha=3.0), x, rngs=nnx.Rngs(0))
    adapted[0].kernel_lora_b[...] += 0.3
    source.load_state_dict({name: torch.tensor(x) for name, x in export_weights(adapted, "torch").items()})
    assert_close(adapted(x), to_numpy(source(torch.tensor(x))))
    assert not np.allclose(adapted(x), model(x))


@slow
def test_a_step_holds_the_float_weights_of_few_layers_at_once(rng):
    layers = (torch.nn.Linear(256, 256, bias=False) for _ in range(12))
    x = normal(rng, 4, 256)
    provider = qwix.LoraProvider(weight_qtype="nf4", tile_size=64, rank=2, alpha=2.0)
    model = load_model(torch.jit.script(torch.nn.Sequential(*layers)))
    graph, factors, rest = nnx.split(qwix.apply_lora_to_model(model, provider, x, rngs=nnx.Rngs(0)), nnx.LoRAParam, ...)
    step = jax.jit(jax.grad(lambda factors, rest: nnx.merge(graph, factors, rest)(x).sum()))
    assert step.lower(factors, rest).compile().memory_analysis().temp_size_in_bytes < 4 * 256 * 256 * 4


@slow
def test_four_bits_take_under_30_percent_of_bfloat16():
    source = tiny_model("mixtral", hidden_size=128, head_dim=64, intermediate_size=192, tie_word_embeddings=True)
    plain = load_model(source, param_dtype=jnp.bfloat16)
    model = quantized(plain, IDS, weight_qtype="nf4", tile_size=64)
    assert logits(model, {"input_ids": IDS}).dtype == logits(plain, {"input_ids": IDS}).dtype

    def size(model):  # as XLA stores them. `nbytes` counts a whole byte for four bits
        weights = jax.tree.leaves(nnx.state(model, nnx.All(nnx.Param, nnx.Not(nnx.PathContains("embed_tokens")))))
        return jax.jit(lambda x: x).lower(weights).compile().memory_analysis().argument_size_in_bytes

    assert 0.25 < size(model) / size(plain) < 0.3


@slow
def test_generate_turns_off_the_dropout_of_qwix(rng):
    model = with_lora(converted("gpt2")[1], {"input_ids": IDS}, rng, weight_qtype="int8", dropout=0.5)
    options = {"max_new_tokens": 3, "return_log_probs": True}
    ours = converters.generate(model, IDS, **options, use_cache=True)
    model.set_attributes(qwix_rngs=nnx.Rngs(1))
    assert not np.allclose(logits(model, {"input_ids": IDS}), logits(model, {"input_ids": IDS}))
    converters.merge_lora(model)
    assert_close(ours, converters.generate(model, IDS, **options), 1e-4)
