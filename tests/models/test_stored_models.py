"""Files that PyTorch wrote, with the outputs that it computed. None of this needs torch."""

import json
import zipfile

import jax
import numpy as np
import pytest
from capturing import census
from flax import nnx
from parity import DATA, assert_close, normal

from converters import ConversionError, load_model, read_checkpoint
from converters.model.entries import names_by_variable
from converters.model.interface import graphs_of

PROGRAMS = [DATA / "files/torch_torchscript", DATA / "files/torch_export_pt2"]


def read_case(folder):
    case, arrays = json.loads((folder / "case.json").read_text()), np.load(folder / "io.npz")
    feeds = [f"in.{name}" for name in case["feeds"]] if "feeds" in case else [n for n in arrays if n.startswith("in.")]
    outputs = [arrays[name] for name in sorted(arrays) if name.startswith("out.")]
    return case, folder / case["entry"], [arrays[name] for name in feeds], outputs


def outputs_and_gradients(model, inputs):
    """The weights' gradients are in the source's layout and under its names, so that two forms can be compared."""
    floats = {index: x for index, x in enumerate(inputs) if x.dtype.kind == "f" and np.isfinite(x).all()}

    def loss(model, floats):
        outputs, rng = model(*(floats.get(index, x) for index, x in enumerate(inputs))), np.random.default_rng(0)
        return sum((y * normal(rng, *y.shape)).sum() for y in jax.tree.leaves(outputs)) / 4, outputs

    (by_weight, by_input), outputs = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(model, floats)
    parts, names, weights = {}, names_by_variable(model), dict(nnx.iter_graph(model))
    for path, gradient in nnx.to_flat_state(by_weight):
        origin, name = gradient.origin, min(names[id(weights[path])])
        parts.setdefault(name, {})[origin.part] = origin.layout.to_source(np.asarray(gradient[...]))
    whole = {name: np.concatenate([found[part] for part in sorted(found)]) for name, found in parts.items()}
    return outputs, by_input, whole


@pytest.mark.parametrize("folder", [*sorted((DATA / "pnnx").iterdir()), *PROGRAMS], ids=lambda folder: folder.name)
def test_matches_pytorch_and_its_unfused_form(folder):
    case, path, inputs, recorded = read_case(folder)
    fused, plain = load_model(path), load_model(path, fuse=False)
    outputs, by_input, by_weight = outputs_and_gradients(fused, inputs)
    assert_close(outputs, recorded)

    kinds = census(fused)
    kinds["BatchNorm"] += kinds["StaticBatchNorm"]
    if folder.name.startswith("bn_"):  # `F.batch_norm` in a module's own code stays an operator
        kinds["BatchNorm"] += sum(node.op == "batch_norm" for node in graphs_of(fused)["forward"].nodes)
    kinds["MultiheadAttention"] = kinds["MultiHeadAttention"]  # the cases spell it as PyTorch does
    assert {kind: kinds[kind] for kind in case.get("modules", ())} == case.get("modules", {})
    assert not census(plain).keys() & {"MultiHeadAttention", "BatchNorm", "StaticBatchNorm", "LSTM", "GRU"}

    plain_outputs, plain_by_input, plain_by_weight = outputs_and_gradients(plain, inputs)
    assert_close((outputs, by_input), (plain_outputs, plain_by_input))
    assert by_weight.keys() >= plain_by_weight.keys()
    for name, gradient in plain_by_weight.items():
        assert_close(by_weight[name], gradient)


@pytest.mark.parametrize("folder", PROGRAMS, ids=lambda folder: folder.name)
def test_programs_can_be_read_as_checkpoints(folder):
    tensors, recorded = read_checkpoint(read_case(folder)[1]), np.load(folder / "expected.npz")
    assert tensors.keys() == recorded.keys()
    for name, array in recorded.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)


def test_a_fixed_size_is_enforced_with_advice():
    _, path, (x, *rest), _ = read_case(DATA / "files/torch_export_pt2")
    with pytest.raises(ConversionError, match=rf"shape\[0\]` fixed at {len(x)}, but got {2 * len(x)}.*dynamic_shapes"):
        load_model(path)(np.concatenate([x, x]), *rest)


@pytest.mark.parametrize("name", ["torch_state_dict_zip", "torch_safetensors_mixed", "torch_whole_module"])
def test_weights_alone_point_to_load_weights(name):
    folder = DATA / "files" / name
    with pytest.raises(ConversionError, match=r"only weights.*`load_weights`"):
        load_model(folder / json.loads((folder / "case.json").read_text())["entry"])


def test_loading_twice_compiles_once():
    _, path, inputs, _ = read_case(DATA / "pnnx/encoder")
    traces = []
    run = nnx.jit(lambda model: traces.append(None) or model(*inputs))
    assert_close(run(load_model(path)), run(load_model(path)))
    assert len(traces) == 1


def test_a_file_may_be_named_as_the_saved_format_is(tmp_path):
    with zipfile.ZipFile(PROGRAMS[0] / "model.pt") as old, zipfile.ZipFile(tmp_path / "model.pt", "w") as new:
        for name in old.namelist():
            new.writestr(f"fusedops-{name}", old.read(name))
    assert census(load_model(tmp_path / "model.pt"))["LSTM"] == 1
