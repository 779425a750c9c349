"""Files that are no checkpoint, that lie about their sizes, or that try to run code."""

import gzip
import json
import os
import pickle
import shutil
import sys
import zipfile

import numpy as np
import pytest
from damage import zipped
from parity import DATA

from converters import ConversionError, read_checkpoint
from converters.formats import checkpoint, pickles


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments


def bare(value):
    """The opcodes that push `value`."""
    return pickle.dumps(value, 2)[2:-1]


def torch_zip(offset=0, shape=(6,), strides=(1,), key="0", extra=b"N"):
    """What `torch.save({"weight": view, "extra": extra})` writes, for a view of `arange(6.)`."""
    storage = b"(" + bare("storage") + b"ctorch\nFloatStorage\n" + b"".join(map(bare, (key, "cpu", 6))) + b"tQ"
    view = b"".join(map(bare, (offset, shape, strides, False, {})))
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"tR"
    data = b"\x80\x02(" + bare("weight") + tensor + bare("extra") + extra + b"d."
    return zipped({"top/data.pkl": data, "top/data/0": np.arange(6, dtype="<f4").tobytes()})


@pytest.fixture
def read(tmp_path):
    def write_and_read(data):
        (tmp_path / "file").write_bytes(data)
        return read_checkpoint(tmp_path / "file")

    return write_and_read


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "the file is empty"),
        (b"just text", "its content is not that of"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "an HTML or XML page"),
        (gzip.compress(b"weights", mtime=0), "gzip"),
        (b"\x93NUMPY\x01\x00", "a single `.npy` array"),
        (b'{"hidden_size": 3}', "no `weight_map`"),
        (zipped({"model/weights.pt": b""}), "unpack it first"),
        (pickle.dumps({"epoch": 3}), "holds no tensors"),
        (pickle.dumps({"a.b": np.ones(1), "a": {"b": np.zeros(1)}}), "two different tensors have the path 'a.b'"),
        (torch_zip(key="1"), "lacks its member 'data/1'"),
        (bytes(16) + b"\x09\0\0\0" + b"\x08\x05\x10\x80\x80\x80\x80\x80\x20", "claims 4,398,046,511,104 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_file_and_the_cause(read, data, message):
    with pytest.raises(ConversionError, match=f"^Cannot read .*file: .*{message}"):
        read(data)


def test_a_missing_file(tmp_path):
    with pytest.raises(ConversionError, match=r"absent\.pt: No such file"):
        read_checkpoint(tmp_path / "absent.pt")


def test_a_view_reads_if_and_only_if_it_lies_inside_its_storage(read, rng):
    for _ in range(100):
        offset, shape, strides = int(rng.integers(-1, 6)), rng.integers(1, 4, 2), rng.integers(-1, 4, 2)
        places = offset + np.tensordot(strides, np.indices(shape), 1)
        data = torch_zip(offset, tuple(shape.tolist()), tuple(strides.tolist()))
        if min(offset, *strides) >= 0 and places.max() < 6:
            np.testing.assert_array_equal(read(data)["weight"], places)
        else:
            with pytest.raises(ConversionError, match="reaches outside its storage of 6 elements"):
                read(data)


@pytest.mark.parametrize("container", ["torch", "pickle"])
def test_nothing_in_a_file_runs(read, tmp_path, monkeypatch, container):
    marker = str(tmp_path / "ran")
    (tmp_path / "planted.py").write_text(f"open({marker!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    calls = [
        Call(os.mkdir, marker),
        Call(exec, f"open({marker!r}, 'w')"),
        Call(pickle.loads, pickle.dumps(Call(os.mkdir, marker))),
    ]
    for extra in [*map(bare, calls), b"cplanted\nanything\n)R"]:
        plain = b"\x80\x02(" + bare("weight") + bare(np.arange(6.0)) + bare("extra") + extra + b"d."
        assert read(torch_zip(extra=extra) if container == "torch" else plain)["weight"].tolist() == [*range(6)]
    assert not os.path.exists(marker)
    assert "planted" not in sys.modules


def test_a_file_cannot_alter_the_reader(read):
    with pytest.raises(ConversionError, match="tries to alter a function"):
        read(torch_zip(extra=b"ctorch._utils\n_rebuild_tensor_v2\n" + bare({"data": 1}) + b"b"))


def test_limits(read, monkeypatch):
    deep = wide = np.ones(1)
    for _ in range(pickles.MAX_DEPTH + 2):
        deep = [deep]
    for _ in range(50):
        wide = [wide, wide]
    monkeypatch.setattr(pickles, "MAX_CONTAINERS", 1000)
    monkeypatch.setattr(checkpoint, "_ALWAYS_ALLOWED", 1000)
    for root in (deep, wide):
        with pytest.raises(ConversionError, match="nests deeper than 100 levels or holds over 1,000 objects"):
            read(pickle.dumps(root))
    with pytest.raises(ConversionError, match="would unpack to 1,000,000 bytes"):
        read(zipped({"zeros.npy": bytes(10**6)}, zipfile.ZIP_DEFLATED))


@pytest.fixture
def index(tmp_path):
    ignore = shutil.ignore_patterns("expected.npz")
    folder = shutil.copytree(DATA / "files" / "torch_sharded_safetensors", tmp_path / "model", ignore=ignore)
    return folder / "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ({"fc.bias": "../other.safetensors"}, "outside its folder"),
        ({"fc.bias": "/other.safetensors"}, "outside its folder"),
        ({"fc.bias": "absent.safetensors"}, "shards are missing: 'absent.safetensors'"),
        ({"ghost": "model-00001-of-00004.safetensors"}, "places 'ghost' in .* which does not hold it"),
        ({"fc.bias": "model.safetensors.index.json"}, "it is JSON, where tensors were expected"),
        ({"fc.bias": 1}, "must map each tensor's name to a file's name"),
        (["fc.bias"], "must map each tensor's name to a file's name"),
    ],
)
def test_a_bad_index(index, places, message):
    index.write_text(json.dumps({"weight_map": places}))
    with pytest.raises(ConversionError, match=message):
        read_checkpoint(index)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(index, encoding):
    text = index.read_text()
    index.write_text(text, encoding, newline="\r\n")
    assert read_checkpoint(index.parent).keys() == json.loads(text)["weight_map"].keys()


def test_a_folder_with_no_checkpoint_or_several(tmp_path):
    with pytest.raises(ConversionError, match="holds no checkpoint"):
        read_checkpoint(tmp_path)
    for name in ("last.pt", "optimizer.pt", "training_args.bin"):
        (tmp_path / name).write_bytes(torch_zip())
    assert list(read_checkpoint(tmp_path)) == ["weight"]
    (tmp_path / "best.pt").write_bytes(torch_zip())
    with pytest.raises(ConversionError, match=r"name one of \['best.pt', 'last.pt'\]"):
        read_checkpoint(tmp_path)
