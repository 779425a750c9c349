"""Opened by its usual reader, each folder computes what the Flax model computed."""

import copy
import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from capturing import strictly
from flax import nnx
from parity import assert_close, to_numpy
from tiny_models import BY_KIND, VOCABULARY, WIDTH, inputs_for, text_batch, tiny_model

from converters import (
    ConversionError,
    add_lora,
    export_weights,
    from_pretrained,
    load_model,
    merge_lora,
    save_model,
    save_pretrained,
    trainable,
)
from converters.common.processes import gathered_later
from converters.export.files import gathered
from converters.graph.checkpoint_layout import as_in_checkpoint

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
load_file = pytest.importorskip("safetensors.torch").load_file
slow = pytest.mark.slow

IDS = {"input_ids": text_batch(np.random.default_rng(0))["input_ids"]}
read = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a folder with a checkpoint in bfloat16, and a fresh copy of its conversion."""

    @functools.cache
    def convert(kind, **settings):
        torch.manual_seed(0)
        tiny_model(kind, **settings).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder, from_pretrained(folder)

    def fresh(kind="llama", **settings):
        folder, model = convert(kind, **settings)
        return folder, nnx.clone(model)

    return fresh


def logits(model, inputs=IDS):
    if isinstance(model, torch.nn.Module):
        return to_numpy(model(**{name: torch.tensor(x) for name, x in inputs.items()}).logits)
    return _logits(model, inputs)


@nnx.jit
def _logits(model, inputs):
    return model(**inputs).logits


def train(model, rng, which=nnx.Param, by=0.05):
    def changed(weight):
        return jnp.asarray(np.asarray(weight) + rng.normal(0, by, weight.shape).astype(weight.dtype))

    nnx.update(model, jax.tree.map(changed, nnx.state(model, which)))
    return model


def adapted(model, rng, targets="q_proj"):
    add_lora(model, rank=2, targets=targets, rngs=nnx.Rngs(0))
    return train(model, rng, nnx.LoRAParam)


def with_peft(base, folder, size=None):
    source = read(base, dtype=torch.float32)
    if size:
        source.resize_token_embeddings(size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(source, folder).eval()


class User:
    """Does to a model what users do, and checks each folder that it writes."""

    ACTIONS = ("train_a_layer", "add_adapters", "train_adapters", "resize", "merge", "reload", "save", "save_adapters")
    EDITS = ("swap_blocks", "delete_a_block", "insert_a_clone", "repeat_a_block", "slice_blocks", "replace_a_layer")

    def __init__(self, base, model, folder, rng):
        self.base, self.model, self.folder, self.rng = base, model, folder, rng
        self.size = VOCABULARY
        self.adapted, self.changed = set(), set()

    def train_a_layer(self):
        name = str(self.rng.choice(["q_proj", "up_proj", "norm", "lm_head"]))
        train(self.model, self.rng, nnx.All(nnx.Param, nnx.PathContains(name)), by=self.rng.choice([1e-4, 0.05]))
        self.changed.add(name)

    def add_adapters(self):
        if free := sorted({"q_proj", "v_proj", "up_proj"} - self.adapted):
            adapted(self.model, self.rng, name := str(self.rng.choice(free)))
            self.adapted.add(name)

    def train_adapters(self):
        train(self.model, self.rng, nnx.LoRAParam)

    def resize(self):
        self.size += 3
        rngs = nnx.Rngs(self.size)
        self.model.model.embed_tokens = nnx.Embed(self.size, WIDTH, rngs=rngs)
        self.model.lm_head = nnx.Linear(WIDTH, self.size, use_bias=False, rngs=rngs)

    def _blocks(self):
        layers = self.model.model.layers
        return layers, *map(int, self.rng.choice(len(layers), 2, replace=False))

    def swap_blocks(self):
        layers, first, second = self._blocks()
        layers[first], layers[second] = layers[second], layers[first]

    def delete_a_block(self):
        layers, position, _ = self._blocks()
        if len(layers) > 2:
            del layers[position]

    def insert_a_clone(self):
        layers, original, position = self._blocks()
        layers.insert(position, train(nnx.clone(layers[original]), self.rng))

    def repeat_a_block(self):
        layers, original, _ = self._blocks()
        layers.append(layers[original])

    def slice_blocks(self):
        self.model.model.layers = self.model.model.layers[::-1][:3]

    def replace_a_layer(self):
        layers, position, _ = self._blocks()
        mlp = layers[position].mlp
        mlp.down_proj = nnx.Linear(*mlp.down_proj.kernel.shape, use_bias=False, rngs=nnx.Rngs(position))

    def merge(self):
        merge_lora(self.model)
        self.adapted, self.changed = set(), self.changed | self.adapted

    def reload(self):
        save_model(self.model, self.folder / "saved")
        self.model = load_model(self.folder / "saved")

    def save(self):
        save_pretrained(self.model, self.folder / "tuned", max_shard_size=self.rng.choice([4000, 9000, 10**9]))
        # A model that still fits bfloat16 is read in that, unless the reader asks.
        options = {} if self.changed or self.adapted or self.size != VOCABULARY else {"dtype": torch.float32}
        assert_close(logits(read(self.folder / "tuned", **options)), logits(self.model))

    def save_adapters(self):
        if not self.adapted - self.changed:
            with pytest.raises(ConversionError, match=r"no adapters|trained too"):
                save_pretrained(self.model, self.folder / "adapter", adapter=True)
            return
        save_pretrained(self.model, self.folder / "adapter", adapter=True)
        assert_close(logits(with_peft(self.base, self.folder / "adapter", self.size)), logits(self.model))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 7))])
def test_any_sequence_of_actions_writes_the_model(converted, tmp_path, seed):
    rng = np.random.default_rng(seed)
    user = User(*converted(), tmp_path, rng)
    for action in [*rng.permutation(User.ACTIONS), "add_adapters", "save_adapters", "reload", "save"]:
        print(action)  # pytest shows these if the test fails
        getattr(user, action)()


@slow
@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_edits_writes_the_model(converted, tmp_path, seed):
    rng = np.random.default_rng(seed)
    user = User(*converted(num_hidden_layers=3, tie_word_embeddings=bool(seed % 2)), tmp_path, rng)
    assert len({nnx.graphdef(block) for block in user.model.model.layers}) == 1
    user.train_a_layer()
    for action in [*rng.permutation([*User.EDITS, "add_adapters", "resize", "reload", "save"]), "save"]:
        print(action)
        getattr(user, action)()


def assert_written(model, folder, source_class=transformers.AutoModelForCausalLM, inputs=IDS):
    save_pretrained(model, folder)
    source, report = source_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    assert_close(logits(source, inputs), logits(model, inputs))
    return source.config


@slow
def test_adapters_go_with_swapped_blocks_but_not_with_another_depth(converted, rng, tmp_path):
    base, model = converted(num_hidden_layers=3, tie_word_embeddings=False)
    layers = adapted(model, rng).model.layers
    layers[0], layers[2] = layers[2], layers[0]
    save_pretrained(model, tmp_path, adapter=True)
    assert_close(logits(with_peft(base, tmp_path)), logits(model))
    del layers[1]
    with pytest.raises(ConversionError, match=r"`model\.layers` have changed in number.*PEFT"):
        save_pretrained(model, tmp_path, adapter=True)


@slow
def test_a_list_of_the_config_follows_its_blocks(rng, tmp_path):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 40, "initializer_range": 0.2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": [2, 5]}
    config = transformers.SmolLM3Config(num_hidden_layers=2, no_rope_layers=[1, 0], **sizes, **heads, **tokens)
    model = load_model(transformers.SmolLM3ForCausalLM(config).eval())
    model.model.layers.insert(0, train(nnx.clone(model.model.layers[1]), rng))
    config = assert_written(model, tmp_path)
    assert (config.no_rope_layers, len(config.layer_types), config.eos_token_id) == ([0, 1, 0], 3, [2, 5])


@slow
@pytest.mark.parametrize(("kind", "settings"), [("resnet", {"depths": [2, 3]}), ("vit", {"num_hidden_layers": 3})])
def test_the_depth_of_an_image_model_is_written(rng, tmp_path, kind, settings):
    model = load_model(source := tiny_model(kind, **settings))
    stacks = (path for path, x in source.named_modules() if path.endswith(("layers", "encoder.layer")) and len(x) == 3)
    blocks = functools.reduce(getattr, next(stacks).split("."), model)
    assert nnx.graphdef(blocks[1]) == nnx.graphdef(blocks[2])
    del blocks[1]
    assert_written(model, tmp_path, type(source), {"pixel_values": rng.standard_normal((2, 3, 16, 16), np.float32)})


@slow
def test_gpt2_with_new_layers_and_blocks_that_know_their_position(tmp_path):
    model = load_model(tiny_model("gpt2", n_layer=3, scale_attn_by_inverse_layer_idx=True))
    blocks = model.transformer.h
    blocks[0].attn.c_proj = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))
    blocks[1].ln_1 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=nnx.Rngs(0))
    blocks[1].mlp.dropout.rate = 0.3
    model.lm_head = nnx.Linear(WIDTH, VOCABULARY, use_bias=False, rngs=nnx.Rngs(1))
    del blocks[2]
    config = assert_written(model, tmp_path)
    assert (config.n_layer, config.tie_word_embeddings) == (2, False)

    blocks[0], blocks[1] = blocks[1], blocks[0]
    with pytest.raises(ConversionError, match=r"`transformer\.h` have changed in number or order"):
        save_pretrained(model, tmp_path)


@slow
def test_code_that_was_replaced_in_pytorch_is_refused(tmp_path):
    source = tiny_model("llama")
    source.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    source.model.norm.variance_epsilon = 0.1
    with pytest.raises(ConversionError, match=r"act_fn.*model\.norm.*no longer fit the config"):
        save_pretrained(load_model(source), tmp_path)


def test_only_the_weights_that_have_outgrown_their_dtype_get_a_wider_one(converted, rng, tmp_path):
    base, model = converted()
    save_pretrained(model, tmp_path)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path, base)), rtol=0, atol=0)
    assert read(tmp_path).dtype == torch.bfloat16

    train(model, rng, nnx.PathContains("norm"), by=1e-5)
    save_pretrained(model, tmp_path)
    wide = [name for name, x in load_file(tmp_path / "model.safetensors").items() if x.dtype != torch.bfloat16]
    assert wide == ["model.norm.weight"]
    assert_close(to_numpy(read(tmp_path).model.norm.weight), export_weights(model, "torch")["model.norm.weight"], 0)

    save_pretrained(model, tmp_path, dtype=jnp.bfloat16)
    assert {x.dtype for x in load_file(tmp_path / "model.safetensors").values()} == {read(tmp_path).dtype}


def test_adapters_are_not_rounded_into_narrow_weights(converted, rng, tmp_path):
    save_model(converted()[1], tmp_path / "saved")
    model = load_model(tmp_path / "saved", param_dtype=jnp.bfloat16)
    layer = adapted(model, rng).model.layers[0].self_attn.q_proj
    wanted = np.asarray(layer.kernel[...], np.float32) + layer.lora_a[...] @ layer.lora_b[...]
    save_pretrained(model, tmp_path / "tuned")
    assert_close(to_numpy(read(tmp_path / "tuned").model.layers[0].self_attn.q_proj.weight).T, wanted, 1e-6)

    merge_lora(narrow := nnx.clone(model), dtype=jnp.bfloat16)
    assert narrow.model.layers[0].self_attn.q_proj.kernel.dtype == jnp.bfloat16
    merge_lora(model)
    assert_close(layer.kernel[...], wanted, 1e-6)
    assert_close(logits(model), logits(narrow), 0.05)


@pytest.mark.parametrize("kind", ["vit", "mixtral", "qwen3_moe", "gpt_neox", "swin", "wav2vec2", "clip"])
def test_the_layout_is_that_of_transformers_own_save(tmp_path, kind):
    from converters.frontends.transformers.describing import describe

    (source := tiny_model(kind)).save_pretrained(tmp_path)
    weights = {name: gathered_later(to_numpy(x)) for name, x in source.state_dict().items()}
    written = gathered(as_in_checkpoint(weights, describe(source)))
    written = {name: torch.tensor(x) for name, x in written.items()}
    torch.testing.assert_close(written, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


@slow
@pytest.mark.parametrize("kind", ["vit", "marian"])
def test_a_saved_model_writes_the_checkpoints_tensors(converted, rng, tmp_path, kind):
    base, model = converted(kind)
    save_model(model, tmp_path / "saved")
    save_pretrained(load_model(tmp_path / "saved"), tmp_path)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path, base)), rtol=0, atol=0)

    # transformers leaves Marian's table of sines out, but not once it has been trained.
    save_pretrained(train(model, rng), tmp_path)
    source = getattr(transformers, f"AutoModelFor{BY_KIND[kind].task}").from_pretrained(tmp_path)
    inputs = inputs_for(source, BY_KIND[kind].task, rng)
    assert_close(logits(source, inputs), logits(model, inputs))


@slow
def test_a_head_for_other_labels_changes_the_config(converted, rng, tmp_path):
    _, model = converted("vit")
    model.classifier = nnx.Linear(WIDTH, 7, rngs=nnx.Rngs(0))
    save_pretrained(model, tmp_path)
    inputs = {"pixel_values": rng.standard_normal((2, 3, 16, 16), np.float32)}
    source = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert_close(logits(source, inputs), logits(model, inputs))


@slow
def test_a_head_that_was_replaced_in_pytorch_changes_the_config_or_is_refused(rng, tmp_path):
    source = tiny_model("vit")
    source.classifier = torch.nn.Linear(WIDTH, 7)
    save_pretrained(load_model(source), tmp_path)
    inputs = {"pixel_values": rng.standard_normal((2, 3, 16, 16), np.float32)}
    assert_close(logits(type(source).from_pretrained(tmp_path), inputs), logits(source, inputs))

    source.classifier = torch.nn.Sequential(torch.nn.Linear(WIDTH, 4))
    with pytest.raises(ConversionError, match=r"classifier\.0\.weight.*no longer fit the config"):
        save_pretrained(load_model(source), tmp_path)


def test_changes_that_the_config_cannot_describe_are_refused(converted, rng, tmp_path):
    def another_activation(block):
        block.mlp.act_fn = nnx.relu

    def a_bias(block):
        block.mlp.down_proj = nnx.Linear(*block.mlp.down_proj.kernel.shape, rngs=nnx.Rngs(0))

    def another_epsilon(block):
        block.input_layernorm.epsilon = 0.1

    def another_norm(block):
        block.input_layernorm = nnx.LayerNorm(WIDTH, epsilon=1e-6, use_bias=False, rngs=nnx.Rngs(0))

    def a_wrapper(block):
        block.mlp.down_proj = nnx.Sequential(block.mlp.down_proj, nnx.relu)

    for change in (another_activation, a_bias, another_epsilon, another_norm, a_wrapper):
        model = adapted(converted()[1], rng)
        change(model.model.layers[0])
        for adapter in (False, True):
            with pytest.raises(ConversionError, match=r"layers\.0\..*no longer fit the config"):
                save_pretrained(model, tmp_path, adapter=adapter)

    model = converted()[1]
    model.model.rotary_emb.inv_freq[...] /= 2
    with pytest.raises(ConversionError, match=r"inv_freq.*no longer fit the config"):
        save_pretrained(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_reordered_rows_count_as_a_change(converted, rng, tmp_path):
    base, model = converted()
    model.model.embed_tokens.embedding[...] = model.model.embed_tokens.embedding[::-1]
    save_pretrained(adapted(model, rng), tmp_path, adapter=True)
    assert_close(logits(with_peft(base, tmp_path)), logits(model))


@slow
def test_what_was_done_to_a_live_module_goes_with_its_adapters(rng, tmp_path):
    tiny_model("llama", "").save_pretrained(base := tmp_path / "base")
    source = read(base)  # its head is new
    source.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
    source.model.norm.weight.data += 0.5
    model = adapted(load_model(source), rng)
    save_pretrained(model, tmp_path / "adapter", adapter=True)

    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert {"lm_head", "model.embed_tokens", "model.norm"} == set(config["modules_to_save"])
    inputs = {"input_ids": IDS["input_ids"] + 4}
    assert_close(logits(with_peft(base, tmp_path / "adapter", VOCABULARY + 4), inputs), logits(model, inputs))
    assert_close(logits(from_pretrained(tmp_path / "adapter"), inputs), logits(model, inputs))


@slow
def test_batch_statistics_go_with_the_adapters(converted, rng, tmp_path):
    base, model = converted("resnet")
    inputs = {"pixel_values": rng.standard_normal((3, 3, 40, 56), np.float32)}
    adapted(model, rng, "convolution").train()
    logits(model, inputs)
    model.eval()
    save_pretrained(model, tmp_path, adapter=True)
    source = transformers.AutoModelForImageClassification.from_pretrained(base, dtype=torch.float32)
    assert_close(logits(peft.PeftModel.from_pretrained(source, tmp_path).eval(), inputs), logits(model, inputs))
    assert_close(logits(from_pretrained(tmp_path), inputs), logits(model, inputs))


def test_adapters_are_never_applied_twice(converted, rng, tmp_path):
    base, model = converted()
    save_pretrained(adapted(model, rng), tmp_path / "merged")
    with pytest.raises(ConversionError, match="holds another model"):
        save_pretrained(model, tmp_path / "merged", adapter=True)

    # Beside their own checkpoint they are right.
    shutil.copytree(base, tmp_path / "both")
    save_pretrained(model, tmp_path / "both", adapter=True)
    assert_close(logits(read(tmp_path / "both", dtype=torch.float32)), logits(model))

    shutil.copytree(base, tmp_path / "original")
    try:
        save_pretrained(model, base)
        with pytest.raises(ConversionError, match="has changed since this model was converted"):
            save_pretrained(model, tmp_path / "adapter", adapter=True)
    finally:
        shutil.copytree(tmp_path / "original", base, dirs_exist_ok=True)


def lora(base, **options):
    torch.manual_seed(1)
    source = peft.get_peft_model(read(base, dtype=torch.float32), peft.LoraConfig(r=3, lora_alpha=5, **options))
    with torch.no_grad():
        for weight in source.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * 0.1)
    return source.eval()


@slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "modules_to_save": ["norm"], "lora_dropout": 0.5},
        ),
        ("gpt2", {"target_modules": ["c_attn", "wte"], "bias": "all", "lora_dropout": 0.5}),
    ],
)
def test_the_adapters_of_a_peft_folder_become_ours(converted, rng, tmp_path, kind, options):
    base = converted(kind)[0]
    (source := lora(base, task_type="CAUSAL_LM", **options)).save_pretrained(tmp_path / "adapter")
    with strictly():
        save_model(from_pretrained(tmp_path / "adapter"), tmp_path / "saved")
    model = load_model(tmp_path / "saved")
    assert_close(logits(model), logits(source))
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model, trainable))) == source.num_parameters(True)
    assert not np.allclose(logits(nnx.view(model, deterministic=False)), logits(model))

    train(model, rng, trainable)
    save_pretrained(model, tmp_path / "merged")
    assert_close(logits(read(tmp_path / "merged")), logits(model))
    save_pretrained(model, tmp_path / "adapter", adapter=True)
    assert_close(logits(again := with_peft(base, tmp_path / "adapter")), logits(model))
    assert again.peft_config["default"].lora_dropout == 0.5


@slow
def test_a_live_peft_model_is_converted_and_left_as_it_was(converted):
    source = lora(converted()[0], target_modules="all-linear", modules_to_save=["lm_head"])
    before = copy.deepcopy(source.state_dict())
    model = load_model(source)
    torch.testing.assert_close(source.state_dict(), before, rtol=0, atol=0)

    inputs = IDS | {"labels": IDS["input_ids"]}
    source(**{name: torch.tensor(x) for name, x in inputs.items()}).loss.backward()
    gradients = nnx.jit(nnx.grad(lambda model: model(**inputs).loss, argnums=nnx.DiffState(0, trainable)))(model)
    theirs = source.get_base_model().model.layers[0].mlp.up_proj.lora_A["default"].weight.grad
    assert_close(gradients["model"]["layers"]["0"]["mlp"]["up_proj"]["lora_a"], to_numpy(theirs).T)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lambda: peft.LoraConfig(trainable_token_indices=[3]), "trainable_token_indices"),
        (lambda: peft.IA3Config(), "IA3"),
        (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
    ],
)
def test_other_kinds_of_adapter_are_refused_by_name(converted, tmp_path, config, name):
    (source := peft.get_peft_model(read(converted()[0]), config())).save_pretrained(tmp_path)
    with pytest.raises(ConversionError, match=name):
        load_model(source)
    with pytest.raises(ConversionError, match=name):
        from_pretrained(tmp_path)


def test_a_generation_config_is_read_or_named(converted, tmp_path):
    from converters.frontends.transformers.reading import read_module

    shutil.copytree(converted()[0], tmp_path, dirs_exist_ok=True)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}', encoding)
        assert read_module(str(tmp_path), None, {}).generation_config.eos_token_id == [7, 9]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9],}')
    with pytest.raises(ConversionError, match=r"generation_config\.json is not valid JSON"):
        from_pretrained(tmp_path)


def test_only_an_adapters_config_holds_a_path(converted, rng, tmp_path):
    base, model = converted()
    save_model(adapted(model, rng), tmp_path / "saved")
    save_pretrained(model, tmp_path / "merged")
    save_pretrained(model, tmp_path / "adapter", adapter=True)
    paths = [str(base).encode(), transformers.__path__[0].encode()]
    telling = [file.name for file in tmp_path.glob("*/*") if any(path in file.read_bytes() for path in paths)]
    assert telling == ["adapter_config.json"]
