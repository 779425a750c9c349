"""A model in several files is the old one, the new one or unreadable at every moment, and never a mixture."""

import concurrent.futures
import errno
import itertools
import os
from pathlib import Path

import pytest

from converters import ConversionError
from converters.export.replacing import replacing


def save(folder, model, shards, config):
    """Writes as transformers does: one file of weights, or else shards and an index."""
    entry = folder / ("index" if shards else "weights")
    with replacing(entry, stale=r"weights|index|shard-\d-of-\d") as partial:
        names = [f"shard-{number}-of-{shards}" for number in range(shards)]
        for name in names:
            partial.with_name(name).write_text(model)
        partial.write_text(" ".join(names) or model)
        partial.with_name("config").write_text(config)


def read(folder):
    """The models that the weights are from, and the config. It is None if a file is missing."""
    try:
        names = ["weights"] if (folder / "weights").exists() else (folder / "index").read_text().split()
        return {(folder / name).read_text() for name in names}, (folder / "config").read_text()
    except FileNotFoundError:
        return None


def files(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def before_each_step(monkeypatch, action):
    def patch(name):
        real = getattr(Path, name)
        monkeypatch.setattr(Path, name, lambda *args, **kwargs: (action(name), real(*args, **kwargs))[1])

    patch("replace")
    patch("unlink")


CHANGES = pytest.mark.parametrize(
    ("old_shards", "new_shards", "config"), list(itertools.product([0, 2], [0, 2, 3], ["same", "other"]))
)


@CHANGES
def test_a_kill_at_any_moment_leaves_no_mixture(tmp_path, monkeypatch, old_shards, new_shards, config):
    save(tmp_path, "old", old_shards, "same")
    (tmp_path / "tokenizer").write_text("mine")
    seen = []
    before_each_step(monkeypatch, lambda step: seen.append(read(tmp_path)))
    save(tmp_path, "new", new_shards, config)

    allowed = [({"old"}, "same"), ({"new"}, config)]
    if config == "other" or old_shards == new_shards > 0:  # only then must a file of the old model be overwritten
        allowed.append(None)
    assert seen[0] == allowed[0]
    assert all(state in allowed for state in seen)
    assert read(tmp_path) == allowed[1]
    assert len(files(tmp_path)) == new_shards + 3
    assert files(tmp_path)["tokenizer"] == "mine"


@CHANGES
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_at_any_rename_leaves_the_old_files(tmp_path, monkeypatch, old_shards, new_shards, config, error):
    save(tmp_path, "old", old_shards, "same")
    before = files(tmp_path)

    def fail_in_turn(step):
        if step == "replace" and next(renames) == failing:
            raise error

    before_each_step(monkeypatch, fail_in_turn)
    for failing in itertools.count():  # noqa: B007
        renames = itertools.count()
        try:
            save(tmp_path, "new", new_shards, config)
            break
        except (ConversionError, KeyboardInterrupt):
            assert files(tmp_path) == before
    assert failing > 0
    assert read(tmp_path) == ({"new"}, config)


def test_saves_at_once_leave_one_model(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for _ in range(20):
            list(pool.map(lambda model: save(tmp_path, model, 2 + int(model) % 2, model), "012345"))
            models, config = read(tmp_path)
            assert models == {config}
            assert len(files(tmp_path)) == 4 + int(config) % 2


def test_what_arrives_during_a_save_is_checked_too(tmp_path):
    def refuse_adapters():
        if (tmp_path / "adapter").exists():
            raise ConversionError("it holds adapters")

    with pytest.raises(ConversionError, match="holds adapters"), replacing(tmp_path / "weights", check=refuse_adapters):
        (tmp_path / "adapter").write_text("theirs")
    assert files(tmp_path) == {"adapter": "theirs"}
