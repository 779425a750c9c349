"""Files that today's PyTorch, Paddle and NumPy write."""

import argparse
import collections
import pickle
import types

import numpy as np
import pytest
from parity import normal, randomize

from converters import ConversionError, read_checkpoint

TORCH_FORMS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
DTYPES = [
    "bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "complex64", "float8_e4m3fn", "float8_e5m2",
]  # fmt: skip

Pair = collections.namedtuple("Pair", ["first", "second"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def through_torch(torch, path):
    def save_and_read(saved, zipped=True, **options):
        torch.save(saved, path, _use_new_zipfile_serialization=zipped, **options)
        return read_checkpoint(path)

    return save_and_read


def assert_holds(checkpoint, tensors):
    assert checkpoint.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert checkpoint[name].dtype.name == str(tensor.dtype).rpartition(".")[2], name
        assert checkpoint[name].shape == tuple(tensor.shape), name
        readable = tensor.float() if "bfloat16" in str(tensor.dtype) else tensor  # Paddle would list the bits
        assert checkpoint[name].tolist() == readable.tolist(), name


def of_every_dtype(torch):
    return {name: (torch.rand(2, 3) * 50).to(getattr(torch, name)) for name in DTYPES}


@TORCH_FORMS
@pytest.mark.parametrize("protocol", [2, 4])
def test_torch_dtypes(torch, through_torch, zipped, protocol):
    tensors = of_every_dtype(torch)
    assert_holds(through_torch(tensors, zipped, pickle_protocol=protocol), tensors)


def test_safetensors_dtypes(torch, path):
    from safetensors.torch import save_file

    tensors = of_every_dtype(torch) | {"scalar": torch.tensor(3), "empty": torch.ones(0, 2)}
    save_file(tensors, path)
    assert_holds(read_checkpoint(path), tensors)


@TORCH_FORMS
def test_random_views_of_one_storage(torch, through_torch, rng, zipped):
    base, views = torch.randn(5, 6, 7), {}
    for index in range(40):
        cuts = tuple(slice(rng.integers(size), None, rng.integers(1, 4)) for size in base.shape)
        view = base[cuts].permute(*rng.permutation(3).tolist())
        views[str(index)] = [view, view[0], view[0, 0, 0], view[:0], view[:1].expand(4, -1, -1)][index % 5]
    checkpoint = through_torch(views | {"base": base}, zipped)
    assert_holds(checkpoint, views | {"base": base})
    assert all(np.shares_memory(view, checkpoint["base"]) for view in checkpoint.values() if view.size)


@TORCH_FORMS
def test_tensors_are_found_inside_anything(torch, through_torch, zipped):
    a, b, c, d, e, f = (torch.randn(size) for size in range(1, 7))
    saved = {
        "list": [None, (a,)],
        "args": argparse.Namespace(rate=0.1, mean=b, device=torch.device("cpu"), dtype=torch.bfloat16),
        "default": collections.defaultdict(list, {3: [c]}),
        "pair": Pair("text", d),
        "queue": collections.deque([e]),
        "object": types.SimpleNamespace(weight=torch.nn.Parameter(f)),
        "others": [np.float32(1), np.arange(3), {1, 2}, frozenset([3]), b"bytes", range(3), torch.Size([2]), print],
    }
    saved["cycle"] = saved
    expected = {"list.1.0": a, "args.mean": b, "default.3.0": c, "pair.1": d, "queue.0": e, "object.weight": f}
    assert_holds(through_torch(saved, zipped), expected)


@TORCH_FORMS
def test_a_whole_module_reads_as_its_state_dict(torch, through_torch, rng, zipped):
    nn = torch.nn
    model = randomize(nn.Sequential(nn.LSTM(2, 3), nn.BatchNorm1d(4), nn.Linear(5, 6, bias=False)), rng)
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    model.append(model[2])
    assert_holds(through_torch(model, zipped), model.state_dict())


def test_a_zip_without_checksums(torch, through_torch, request):
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    tensors = {"weight": torch.randn(3, 4)}
    assert_holds(through_torch(tensors), tensors)


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("kind", ["sparse", "quantised", "meta", "conjugated"])
def test_tensors_that_are_not_plain_are_skipped_with_a_warning(torch, through_torch, kind):
    plain = torch.randn(2, 3)
    odd = {
        "sparse": plain.to_sparse,
        "quantised": lambda: torch.quantize_per_tensor(plain, 0.1, 0, torch.qint8),
        "meta": lambda: plain.to("meta"),
        "conjugated": plain.cfloat().conj,
    }[kind]()
    with pytest.warns(UserWarning, match=f"Skipped .*{kind}"):
        assert_holds(through_torch({"odd": odd, "plain": plain}), {"plain": plain})


def test_torch_tensors_in_a_plain_pickle_are_refused(torch, path):
    path.write_bytes(pickle.dumps({"weight": torch.ones(2)}))
    with pytest.raises(ConversionError, match=r"write it with `torch\.save`"):
        read_checkpoint(path)


@pytest.mark.parametrize("safe", [True, False])
def test_shards_from_the_hub_library(torch, tmp_path, safe):
    from huggingface_hub import save_torch_state_dict

    tensors = {f"layer.{index}": torch.randn(index + 5, 4) for index in range(4)}
    save_torch_state_dict(dict(tensors), tmp_path, max_shard_size=150, safe_serialization=safe)
    checkpoint = read_checkpoint(tmp_path)
    assert (checkpoint.format, checkpoint.framework) == ("sharded-index", "torch")
    assert_holds(checkpoint, tensors)


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("nested", [False, True])
def test_paddle_state_dicts(paddle, path, rng, protocol, nested):
    nn = paddle.nn
    state = randomize(nn.Sequential(nn.GRU(2, 3), nn.BatchNorm1D(4), nn.Linear(5, 6)), rng).state_dict()
    state["half"] = paddle.to_tensor(normal(rng, 2, 3)).astype("bfloat16")
    paddle.save({"model": state, "epoch": 3} if nested else state, str(path), protocol=protocol)
    checkpoint = read_checkpoint(path)
    assert checkpoint.framework == "paddle"
    assert_holds(checkpoint, {"model." * nested + name: tensor for name, tensor in state.items()})


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "bfloat16", "float32", "float64"])
def test_a_paddle_tensor_record(paddle, path, rng, dtype):
    tensor = paddle.to_tensor(normal(rng, 2, 3) * 9).astype(dtype)
    paddle.save(tensor.value().get_tensor(), str(path), use_binary_format=True)
    assert_holds(read_checkpoint(path), {path.name: tensor})


def arrays_in_every_order(rng):
    x = normal(rng, 2, 3, 4)
    return {"c": x, "fortran": x.T, "permuted": x.swapaxes(0, 1), "scalar": np.array(2), "big": x.astype(">f8")}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_arrays(path, rng, protocol):
    arrays = arrays_in_every_order(rng) | {"empty": np.ones((0, 2))}
    path.write_bytes(pickle.dumps(arrays | {"objects": np.array([print]), "text": np.array(["a"])}, protocol))
    checkpoint = read_checkpoint(path)
    assert checkpoint.framework is None
    assert_holds(checkpoint, {name: a.astype(a.dtype.newbyteorder("=")) for name, a in arrays.items()})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, rng, save):
    arrays = arrays_in_every_order(rng)
    save(tmp_path / "weights.npz", **arrays, objects=np.array([print]), text=np.array("a"))
    with pytest.warns(UserWarning, match="Skipped 'objects'"):
        checkpoint = read_checkpoint(tmp_path / "weights.npz")
    assert_holds(checkpoint, {name: a.astype(a.dtype.newbyteorder("=")) for name, a in arrays.items()})
