"""A model whose lists, members and ties have been edited comes back from `save_model` whole."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from parity import assert_close
from stored import contents

from converters import ConversionError, load_model, save_model
from converters.saving import _checksum_of_objects

torch = pytest.importorskip("torch")
nn = torch.nn

IDS = np.array([[3, 1, 4], [6, 5, 2]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act, self.scale, self.dropout = nn.Linear(4, 4), nn.Tanh(), 0.5, nn.Dropout(0.25)

    def forward(self, x):
        h = self.act(self.fc(x))[:, None]
        rate = self.dropout.p if self.training else 0.0
        return x + self.scale * nn.functional.scaled_dot_product_attention(h, h, h, dropout_p=rate)[:, 0]


class Keep(nn.Module):
    def forward(self, x, notes):
        notes.mean = x.mean(1, keepdim=True)
        return x * 2


class Use(nn.Module):
    def forward(self, x, notes):
        return x - notes.mean


class Notes:
    pass


class Net(nn.Module):
    """`head` comes before `table` in the alphabet, so it borrows the weight."""

    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(7, 4), nn.ModuleList(Block() for _ in range(3))
        self.keep, self.use, self.shape = Keep(), Use(), (7, 4)
        self.tail, self.head = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 4)), nn.Linear(4, 7)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x, notes = self.table(ids), Notes()
        for block in self.blocks:
            x = block(x)
        return self.head(self.tail(self.use(self.keep(x, notes), notes)))


@pytest.fixture(scope="module")
def converted():
    torch.manual_seed(0)
    return load_model(Net().eval(), torch.tensor(IDS))


@pytest.fixture
def model(converted):
    return nnx.clone(converted)


EDITS = {
    "none": lambda model: None,
    "longer": lambda model: model.blocks.insert(1, nnx.Linear(4, 4, rngs=nnx.Rngs(0))),
    "repeated": lambda model: model.blocks.append(model.blocks[0]),
    "reversed": lambda model: setattr(model, "blocks", model.blocks[::-1]),
    "sliced": lambda model: setattr(model, "tail", model.tail[1:2]),
    "empty": lambda model: model.blocks.__delitem__(slice(None)),
    "function": lambda model: setattr(model.blocks[1], "act", jax.nn.gelu),
    "function in a list": lambda model: model.tail.insert(1, jax.nn.silu),
    "untied": lambda model: setattr(model, "head", nnx.Linear(4, 2, rngs=nnx.Rngs(0))),
    "rate": lambda model: setattr(model.blocks[0].dropout, "rate", 0.75),
    "attribute": lambda model: setattr(model, "note", ("tuned", 3)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_model_comes_back(model, tmp_path, edit):
    EDITS[edit](model)
    save_model(model, tmp_path)
    again = load_model(tmp_path)
    assert contents(again) == contents(model)
    assert again.shape == (7, 4)
    for each in (model, again):
        each.blocks.append(jax.nn.tanh)  # it is still a list
        each.train()
    assert_close(*(nnx.jit(lambda each: each(IDS))(each) for each in (again, model)), 0)


def test_a_tie_holds_and_a_part_takes_the_weight_that_it_borrows(model, tmp_path):
    save_model(model, tmp_path / "whole")
    again = load_model(tmp_path / "whole")
    assert again.head.weight is again.table.embedding
    assert "weight" not in nnx.state(again)["head"]

    model.tail.append(model.head)
    save_model(model.tail, tmp_path / "part")
    part, x = load_model(tmp_path / "part"), np.ones((2, 4), np.float32)
    assert_close(nnx.jit(lambda part: part(x))(part), model.tail(x))


def item(name, axis=None):
    return {"type": "Item", "name": name, "channel_axis": axis}


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("stack", 3),
        ("stack", ["0", "1", "2"]),
        ("stack", [item("0"), item("1"), item("__class__")]),
        ("stack", [item("0"), item("1"), item("2", "last")]),
        ("ties", "head"),
        ("ties", [{"type": "Tie", "owner": ["table", "embedding"], "borrower": []}]),
        ("ties", [{"type": "Tie", "owner": [["table"]], "borrower": ["head", "weight"]}]),
        ("attributes", [["shape", 1]]),
        ("attributes", {"type": "Attributes", "values": [["shape"]], "others": []}),
        ("attributes", {"type": "Attributes", "values": [["f", {"type": "function", "name": "relu"}]], "others": []}),
    ],
)
def test_a_record_that_does_not_fit_is_refused(model, tmp_path, name, record):
    save_model(model, tmp_path)
    manifest = json.loads((tmp_path / "model.json").read_text())
    holder = next(entry for entry in manifest["objects"] if name in entry.get("records", ()))
    holder["records"][name] = record
    manifest["sha256"]["objects"] = _checksum_of_objects(manifest["objects"])
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(ConversionError, match=f"record '{name}' that does not fit"):
        load_model(tmp_path)
