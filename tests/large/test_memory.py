"""Loading copies each weight once. `benchmarks/memory.py` measures the whole process."""

import itertools
import shutil
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored
import two_processes
from capturing import convert
from flax import nnx
from parity import DATA, assert_close

from converters import (
    ConversionError,
    add_lora,
    export_weights,
    from_pretrained,
    load_model,
    read_checkpoint,
    save_model,
)
from converters.common.checksums import checksum
from converters.formats import mapping

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="files are not mapped there")


@pytest.fixture
def map_everything(monkeypatch):
    def start():
        monkeypatch.setattr(mapping, "SMALLEST_MAPPED", 1)
        monkeypatch.setattr(mapping, "CHUNK", 100)

    return start


@pytest.mark.parametrize("kind", ["exported", "packed", "Paddle-Lite"])
def test_a_mapped_file_gives_the_same_weights(map_everything, tmp_path, kind):
    path = DATA / "mmdnn/model/fused.nb" if kind == "Paddle-Lite" else stored.read(kind)[0]
    expected = stored.contents(load_model(path))
    map_everything()
    model = load_model(path)
    save_model(model, tmp_path)
    assert stored.contents(model)[1:] == stored.contents(load_model(tmp_path))[1:] == expected[1:]


def test_nothing_depends_on_the_file_afterwards(map_everything, tmp_path):
    map_everything()
    path = shutil.copy(stored.read("traced")[0], tmp_path / "model.pt")
    model, checkpoint = load_model(path), read_checkpoint(path)
    path.write_bytes(bytes(path.stat().st_size))
    expected = dict(read_checkpoint(stored.read("traced")[0]))
    assert_close([export_weights(model, "torch"), dict(checkpoint)], [expected, expected], 0)


def test_damage_to_a_mapped_weight_is_found(map_everything, tmp_path):
    map_everything()
    source = stored.read("traced")[0]
    data = bytearray(source.read_bytes())
    data[data.index(max(read_checkpoint(source).values(), key=np.size).tobytes())] ^= 1
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(ConversionError, match="CRC"):
        load_model(tmp_path / "model.pt")


@pytest.mark.parametrize("form", ["traced", "saved"])
def test_a_large_matrix_is_held_once(torch, tmp_path, form):
    path = tmp_path / "model.pt"
    torch.jit.trace(torch.nn.Linear(4096, 2048), torch.zeros(2, 4096), check_trace=False).save(path)
    model = load_model(path)
    if form == "saved":
        save_model(model, path := tmp_path / "saved")
    tracemalloc.start()  # it sees NumPy's arrays, which JAX takes over
    model = load_model(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < peak / (4096 * 2048 * 4) < 1.3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_sharded_model_is_written_one_tensor_at_a_time(torch, tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 256, "hidden_size": 640, "intermediate_size": 768, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 2}
    source = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model = load_model(source, sharding=jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2]))
    add_lora(model, rank=2, rngs=nnx.Rngs(0))
    two_processes.check_peaks(model, tmp_path)
    expected = {name: x.numpy() for name, x in source.state_dict().items()}
    assert_close(dict(read_checkpoint(tmp_path / "weights.safetensors")), expected, 0)
    assert_close(export_weights(load_model(tmp_path / "saved"), "torch"), expected, 0)
    torch.testing.assert_close(type(source).from_pretrained(tmp_path / "home").state_dict(), source.state_dict())


def test_the_first_step_can_reuse_the_memory_of_the_weights():
    weights = jax.tree.leaves(nnx.state(load_model(stored.read("traced")[0]), nnx.Param))
    addresses = {weight.unsafe_buffer_pointer() for weight in weights}
    updated = jax.jit(lambda weights: [weight + 1 for weight in weights], donate_argnums=0)(weights)
    assert {weight.unsafe_buffer_pointer() for weight in updated} == addresses


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.bool_, jnp.complex64])
@pytest.mark.parametrize("shape", [(), (4, 5, 3331)])
def test_a_checksum_is_the_same_on_the_host_and_on_devices(rng, dtype, shape):
    array = np.asarray(100 * rng.standard_normal(shape)).astype(dtype)
    everywhere = jax.NamedSharding(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2]), jax.P())
    assert checksum(jax.device_put(array)) == checksum(jax.device_put(array, everywhere))


@pytest.mark.slow
def test_a_live_module_keeps_its_weights_and_shares_none(torch, rng):
    source = torch.nn.Sequential(torch.nn.Embedding(300, 40), torch.nn.Linear(40, 300))
    before = {name: x.numpy().copy() for name, x in source.state_dict().items()}
    model = convert(source, [np.array([[1, 2, 3], [4, 5, 6]])], "live")
    assert_close({name: x.numpy() for name, x in source.state_dict().items()}, before, 0)
    for weight in source.parameters():
        weight.data.zero_()
    assert_close(export_weights(model, "torch"), before, 0)


@pytest.mark.slow
def test_from_pretrained_empties_only_what_it_has_copied(torch, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=900, n_embd=64, n_layer=1, n_head=2, tie_word_embeddings=False)
    source = transformers.GPT2LMHeadModel(config)
    source.save_pretrained(tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    monkeypatch.setattr(mapping, "CHUNK", 20_000)
    # Each weight is split along one of its axes, and two devices hold each shard.
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))
    specs = itertools.cycle([jax.P("model"), jax.P(None, "model")])
    model = from_pretrained(
        tmp_path, sharding=lambda _, x: jax.NamedSharding(mesh, next(specs)) if x.ndim > 1 else None
    )
    assert_close(export_weights(model, "torch"), {name: x.numpy() for name, x in source.state_dict().items()}, 0)
    assert (tmp_path / "model.safetensors").read_bytes() == before
