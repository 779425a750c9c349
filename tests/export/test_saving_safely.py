"""Saves that fail, are killed, or overlap: nothing of the user's is lost."""

import concurrent.futures
import errno
import os
import pickle
import shutil
import stat
import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import stored
from flax import nnx
from parity import assert_close
from stored import contents

import fusedops
from converters import ConversionError, export_onnx, export_weights, load_model, quantize, save_model
from converters.export.replacing import replacing


@pytest.fixture
def model():
    return load_model(stored.read("traced")[0])


def visible(folder):
    return sorted(path.name.partition("-")[0] for path in folder.iterdir())


@pytest.mark.parametrize("name", ["notes.txt", "model.json"])
def test_a_foreign_folder_is_left_alone(tmp_path, model, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ConversionError, match=f"holds '{name}', and no model from `save_model`"):
        save_model(model, tmp_path)
    with pytest.raises(ConversionError, match="Cannot make the folder"):
        save_model(model, tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_hidden_files_neither_stop_a_save_nor_are_removed(tmp_path, model):
    files = [".DS_Store", ".tmp_notes", ".tmpconfig", "Thumbs.db", ".model.json.mine.partial"]
    for name in files:
        (tmp_path / name).write_text("mine")
    (tmp_path / ".tmp_cache").mkdir()
    for _ in range(2):
        save_model(model, tmp_path)
    assert visible(tmp_path) == sorted([*files, ".tmp_cache", "model.json", "weights"])


@pytest.mark.parametrize("failing_sync", [0, 1])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_failed_save_leaves_the_earlier_one(tmp_path, monkeypatch, model, rng, failing_sync, is_killed):
    save_model(model, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before, files, syncs = contents(model), visible(tmp_path), iter(range(9))

    def sync(descriptor):
        if next(syncs) == failing_sync:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        if is_killed:  # a killed process cleans nothing up
            patch.setattr(type(tmp_path), "unlink", lambda *args, **kwargs: None)
            patch.setattr(shutil, "rmtree", lambda *args, **kwargs: None)
        with pytest.raises(ConversionError, match="No space left"):
            save_model(stored.perturb(model, rng), tmp_path)
    assert contents(load_model(tmp_path)) == before
    assert (visible(tmp_path) == files) != is_killed

    # The next save makes room before it writes: only the earlier model and its own workspace are there.
    seen, real_sync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (seen.append(len(visible(tmp_path))), real_sync(descriptor)))
    save_model(model, tmp_path)
    assert seen[0] == len(files) + 1
    assert contents(load_model(tmp_path)) == contents(model)
    assert visible(tmp_path) == files
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_killed_writer_s_file_is_cleared_and_a_living_one_s_is_not(tmp_path, model):
    path = tmp_path / "back.safetensors"
    code = """
import pathlib, sys
from converters.export.replacing import replacing
with replacing(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        export_weights(model, "torch", path)
        assert len(visible(tmp_path)) == 2
        writer.kill()
    export_weights(model, "torch", path)
    assert visible(tmp_path) == [path.name]


@pytest.mark.slow
def test_overlapping_saves_and_loads_always_give_one_whole_model(tmp_path, model, rng):
    models = [stored.perturb(nnx.clone(model), rng) for _ in range(3)]
    whole, is_done = [contents(each) for each in models], threading.Event()
    save_model(models[0], tmp_path)

    def read():
        while not is_done.is_set():
            assert contents(load_model(tmp_path)) in whole

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        reader = pool.submit(read)
        try:
            list(pool.map(lambda each: save_model(each, tmp_path), models * 8))
        finally:
            is_done.set()
        reader.result()
    assert contents(load_model(tmp_path)) in whole
    assert visible(tmp_path) == ["model.json", "weights"]


def test_a_reader_follows_a_save_that_overtakes_it(tmp_path, monkeypatch, model, rng):
    from converters.formats import safetensors_file

    save_model(model, tmp_path)
    real_read = safetensors_file.read

    def overtaken(path):
        monkeypatch.setattr(safetensors_file, "read", real_read)
        save_model(stored.perturb(model, rng), tmp_path)
        return real_read(path)

    monkeypatch.setattr(safetensors_file, "read", overtaken)
    assert contents(load_model(tmp_path)) == contents(model)


def test_loading_writes_nothing(tmp_path, model):
    save_model(model, tmp_path)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.iterdir())}
    load_model(tmp_path)
    assert {path: path.stat().st_mtime_ns for path in (tmp_path, *tmp_path.iterdir())} == before


def test_writing_over_a_file_keeps_its_permissions(tmp_path, model):
    def write():
        save_model(model, tmp_path)
        export_weights(model, "torch", tmp_path / "back.safetensors")
        return list(tmp_path.iterdir())

    (usual := tmp_path / ".usual").touch()
    assert {path.stat().st_mode for path in write()} == {usual.stat().st_mode}
    for path in tmp_path.iterdir():
        path.chmod(0o640)
    assert {stat.S_IMODE(path.stat().st_mode) for path in write()} == {0o640}


def test_a_failed_onnx_export_leaves_the_earlier_file(tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    with replacing(path := tmp_path / "layer.onnx") as partial:
        partial.write_text("before")

    def fill_the_disk(model, file, format):
        with open(file, "w") as stream:
            stream.write("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(onnx, "save", fill_the_disk)
    with pytest.raises(ConversionError, match="No space left"):
        export_onnx(fusedops.GRU(2, 3, rngs=nnx.Rngs(0)), path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "before")]


@pytest.mark.filterwarnings("ignore:The model's code never calls")
def test_whatever_is_accepted_loads(tmp_path, model):
    def linear():
        return nnx.Linear(2, 3, rngs=nnx.Rngs(0))

    model.in_dict = nnx.data({"a": linear(), "b": [jnp.ones(2), None]})
    model.arrays = nnx.data([jnp.ones(2), (jnp.zeros((0, 3)), nnx.Param(jnp.ones(())))])
    model.named = nnx.Dict({"a.b": linear()})
    model.fc.kernel = nnx.Param(jnp.ones((9, 9)))  # another size than the constructor's
    model.fc.note = "mine"
    save_model(model, tmp_path)
    assert contents(load_model(tmp_path)) == contents(model)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: setattr(model, "ids", nnx.data(np.array([2**40]))),
        lambda model: setattr(model, "words", nnx.data(np.array(["a"]))),
        lambda model: setattr(model.fc, "train", 3),
        lambda model: delattr(model.fc, "kernel"),
        lambda model: setattr(model.lstm, "hidden_size", -1),
    ],
)
def test_whatever_would_not_load_is_refused_before_writing(tmp_path, model, spoil):
    save_model(model, tmp_path)
    before = contents(model)
    spoil(model)
    with pytest.raises(ConversionError, match="Nothing was written"):
        save_model(model, tmp_path)
    assert contents(load_model(tmp_path)) == before


def test_a_quantised_model_can_be_pickled():
    path, inputs = stored.read("traced")
    model = quantize(load_model(path), [inputs])
    forward = nnx.jit(lambda model: model(*inputs))
    assert_close(forward(pickle.loads(pickle.dumps(model))), forward(model), 0)
    assert pickle.loads(pickle.dumps(type(model.lstm))) is type(model.lstm)
