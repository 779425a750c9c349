"""`int8_scales`, against Paddle's compiled pass and the corrections of its defects."""

import json

import numpy as np
import pytest
import stored
from capturing import convert
from parity import DATA, assert_close, normal, randomize

from converters import ConversionError, Scale, int8_scales, load_model, read_checkpoint, save_model
from converters.formats import paddle_model
from converters.frontends.paddle.source import describe

CASES = sorted((DATA / "scales").iterdir())


def assert_table(table, expected):
    written = json.loads(table.to_json())
    assert {name: entry["unsigned"] for name, entry in written.items()} == {
        n: e["unsigned"] for n, e in expected.items()
    }
    for name, entry in expected.items():
        np.testing.assert_allclose(written[name]["scale"], np.float64(entry["scale"]), 1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_gives_paddle_s_table_corrected(folder, fuse):
    scales = json.loads((folder / "scales.json").read_text())
    assert_table(int8_scales(load_model(folder, fuse=fuse), scales["given"]), scales["paddle"] | scales["correct"])


@pytest.mark.parametrize("name", ["backward_chain", "scale_op"])
def test_thresholds_in_the_program_are_given_scales(monkeypatch, tmp_path, name):
    scales, read = json.loads((DATA / "scales" / name / "scales.json").read_text()), paddle_model.read_program
    left = dict(scales["given"])

    def with_thresholds(path):
        for op in (program := read(path)).operations:
            for result in left.keys() & {*op.outputs.get("Out", ()), *op.outputs.get("Output", ())}:
                op.attributes["out_threshold"] = 1 / left.pop(result)
        return program

    monkeypatch.setattr(paddle_model, "read_program", with_thresholds)
    save_model(load_model(DATA / "scales" / name), tmp_path)
    assert len(left) < len(scales["given"])
    assert_table(int8_scales(load_model(tmp_path), left), scales["paddle"] | scales["correct"])


@pytest.mark.parametrize("name", ["paddle2_jit_transformer", "paddle3_jit_transformer"])
def test_tensors_inside_fused_attention_keep_their_entries(name):
    path, _ = stored.read(f"files/{name}")
    program = paddle_model.read_program(paddle_model.Files(path))
    steps = describe(program, program).ranges.steps
    (query,) = next(
        step for step in steps if step.kind == "keep" and step.inputs[0].startswith(("linear", "add"))
    ).inputs
    fused, plain = (int8_scales(load_model(path, fuse=fuse), {query: 0.25}) for fuse in (True, False))
    assert_table(fused, json.loads(plain.to_json()))
    assert (
        sum(scale.values.tolist() == [0.25] for scale in fused.values()) == 3
    )  # projected, split in heads, transposed
    matrices = {name: weight for name, weight in read_checkpoint(path).items() if weight.ndim == 2 and "linear" in name}
    assert_close({name: fused[name].values for name in matrices}, {n: 1 / abs(w).max(0) for n, w in matrices.items()})


@pytest.fixture
def zoo():
    return pytest.importorskip("zoo", exc_type=ModuleNotFoundError)


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_ranges_travel_through_a_pytorch_model(torch, zoo, rng, form):
    def forward(self, x):
        left = self.flatten(self.pool(self.relu(self.conv(x))))
        return self.join(left, self.shift(self.other(x)).flatten(1))

    nn = torch.nn
    layers = {"conv": nn.Conv2d(3, 4, 3), "relu": nn.ReLU(True), "pool": nn.MaxPool2d(2), "flatten": nn.Flatten()}
    layers |= {"other": nn.Tanh(), "shift": zoo.Function(lambda self, x: x * -4)}
    source = zoo.Function(forward, **layers, join=zoo.Function(lambda self, *parts: torch.cat(parts, 1)))
    model = convert(source, [normal(rng, 2, 3, 6, 7)], form)

    def ranges(given):
        return {name: (*s.values, s.unsigned) for name, s in int8_scales(model, given).items() if name in layers}

    assert ranges({"relu": 0.5}) == dict.fromkeys(["relu", "pool", "flatten"], (0.5, True))
    assert ranges({"other": Scale(np.ones(1), True)}) == {"other": (1, True), "shift": (0.25, False)}
    assert ranges({"join": 0.1}) == {"other": (0.4, False)} | dict.fromkeys(
        ["relu", "pool", "flatten", "shift"], (0.1, False)
    )


@pytest.mark.parametrize(("form", "fuse"), [("traced", True), ("traced", False), ("scripted", True)])
@pytest.mark.slow
def test_weight_scales_of_pytorch_s_layers(torch, zoo, rng, form, fuse):
    def rows(*tensors, axis=0):
        return 1 / np.max([t.detach().abs().movedim(axis, 0).flatten(1).amax(1) for t in tensors], 0)

    tagger, net, attends = (randomize(source, rng).eval() for source in (zoo.Tagger(), zoo.ConvNet(), zoo.Encoder()))
    expected = {name: rows(w) for name, w in tagger.state_dict().items() if "weight_hh" in name or name == "mix.weight"}
    state = tagger.state_dict()
    expected |= {name: rows(w, state[name.replace("_ih", "_hh")]) for name, w in state.items() if "weight_ih" in name}
    expected |= dict.fromkeys(["head.weight", "embed.weight"], rows(tagger.head.weight))
    table = int8_scales(convert(tagger, [rng.integers(11, size=(2, 5))], form, fuse=fuse))
    assert table.keys() == expected.keys()
    assert_close({name: scale.values for name, scale in table.items()}, expected)

    table = int8_scales(convert(net, [normal(rng, 2, 3, 12, 9)], form, fuse=fuse))
    assert_close(
        [table["stem.weight"].values, table["up.weight"].values], [rows(net.stem.weight), rows(net.up.weight, axis=1)]
    )
    if fuse:
        table = int8_scales(convert(attends, [normal(rng, 2, 5, 8), np.zeros((2, 5), bool)], form))
        packed = attends.encoder.layers[1].self_attn.in_proj_weight
        assert_close(table["encoder.layers.1.self_attn.in_proj_weight"].values, rows(packed))


def test_bad_scales_are_named():
    model = load_model(DATA / "scales/pass_through")
    name = next(iter(json.loads((DATA / "scales/pass_through/scales.json").read_text())["given"]))
    with pytest.raises(ConversionError, match=f"'{name}_', which the model never computes. It has .*'{name}'"):
        int8_scales(model, {f"{name}_": 1})
    for scale in (0, -1, np.nan, [1, 2]):
        with pytest.raises(ValueError, match="one positive, finite number"):
            int8_scales(model, {name: scale})
