"""Models of timm, in and out."""

import json

import numpy as np
import pytest
from flax import nnx
from going_home import assert_same, change, perturbed, save_without_torch, with_adapters
from parity import assert_close, normal, to_numpy
from typer.testing import CliRunner

import converters
from converters import ConversionError
from converters.cli import app

timm = pytest.importorskip("timm")
torch = pytest.importorskip("torch")

VIT = {"img_size": (16, 24), "patch_size": 8, "embed_dim": 12, "depth": 2, "num_heads": 2, "num_classes": 7}


def reload(folder, **options):
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("timm") / "vit"
    source = perturbed(timm.create_model("vit_tiny_patch16_224", **VIT))
    timm.models._hub.save_for_hf(source, folder, {"label_names": list("abcdefg")}, safe_serialization=True)
    return folder


@pytest.fixture(scope="module")
def converted(folder):
    return converters.from_pretrained(folder.parent, subfolder="vit", methods=["forward_features", "forward_head"])


@pytest.fixture
def model(converted):
    return nnx.clone(converted)


@pytest.fixture
def images(rng):
    return normal(rng, 3, 3, 16, 24)


def test_it_needs_no_example(model, folder, images, rng):
    assert_same(model, reload(folder), images)
    assert_same(model, reload(folder), images, method="forward_features")
    assert_same(model, reload(folder), normal(rng, 5, 7, 12), method="forward_head")


def test_a_trained_model_with_a_new_head_goes_home_without_torch(model, images, rng, tmp_path):
    converters.save_pretrained(model, tmp_path / "out", max_shard_size=100)
    assert reload(tmp_path / "out").pretrained_cfg["label_names"] == list("abcdefg")
    model.head = nnx.Linear(12, 4, rngs=nnx.Rngs(0))
    change(model, rng)
    save_without_torch(model, tmp_path / "out")
    assert_same(model, reload(tmp_path / "out"), images)
    assert "label_names" not in (tmp_path / "out" / "config.json").read_text()


def test_a_live_module_goes_home(rng, tmp_path):
    source = perturbed(timm.create_model("test_resnet", in_chans=2, drop_path_rate=0.1))
    source.fc = torch.nn.Linear(source.fc.in_features, 5)
    model, images = converters.load_model(source), normal(rng, 3, 2, 40, 56)
    assert_same(model, source, images)
    model.train()
    model(images)  # the statistics move
    model.eval()
    converters.save_pretrained(with_adapters(model, rng, targets=["conv1"]), tmp_path)
    assert_same(model, reload(tmp_path), images)


def test_peft_loads_the_adapters_with_a_new_head(folder, images, rng, tmp_path):
    peft = pytest.importorskip("peft")
    model = with_adapters(converters.from_pretrained(folder, num_classes=3), rng)
    converters.save_pretrained(model, tmp_path, adapter=True)
    assert_same(model, peft.PeftModel.from_pretrained(reload(folder, num_classes=3), tmp_path), images)


def test_what_the_config_cannot_say_is_refused(model, tmp_path):
    shorter = nnx.clone(model)
    del shorter.blocks[0]
    with pytest.raises(ConversionError, match="config cannot follow"):
        converters.save_pretrained(shorter, tmp_path)
    model.blocks[0].mlp.act = nnx.relu
    with pytest.raises(ConversionError, match=r"`blocks\.0\.mlp\.act`.*timm would build another model"):
        converters.save_pretrained(model, tmp_path)
    unwritable = converters.load_model(timm.create_model("vit_tiny_patch16_224", **VIT, act_layer=torch.nn.ReLU))
    with pytest.raises(ConversionError, match="that its config can build"):
        converters.save_pretrained(unwritable, tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_auto_class_gives_the_wrapper_of_transformers(images, tmp_path):
    transformers = pytest.importorskip("transformers")
    wrapped = tmp_path / "wrapped"
    source = timm.create_model("test_resnet", num_classes=4).eval()
    timm.models._hub.save_for_hf(source, wrapped, safe_serialization=True)
    config = json.loads((wrapped / "config.json").read_text())
    del config["model_args"]  # transformers passes the number of classes itself
    (wrapped / "config.json").write_text(json.dumps(config))
    model = converters.from_pretrained(wrapped, auto_class=transformers.AutoModelForImageClassification)
    assert_close(model(pixel_values=images).logits, to_numpy(source(torch.tensor(images))), 1e-4)


def test_the_commands_take_its_folder(folder, images, tmp_path):
    options = ["--num-labels", "2", "--method", "forward_features"]
    assert CliRunner().invoke(app, ["convert", str(folder), str(tmp_path / "saved"), *options]).exit_code == 0
    model = converters.load_model(tmp_path / "saved")
    assert model(images).shape == (3, 2)
    assert_same(model, reload(folder), images, method="forward_features")
    assert CliRunner().invoke(app, ["export", str(folder), str(tmp_path / "flax"), "--format", "flax"]).exit_code == 0


@pytest.mark.download
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "resnet18.a1_in1k"])
def test_a_released_model_goes_home(name, rng, tmp_path):
    model, images = converters.from_pretrained(name), normal(rng, 1, 3, 64, 96)
    assert_same(model, timm.create_model("resnet18.a1_in1k", pretrained=True), images)
    model.fc = nnx.Linear(512, 10, rngs=nnx.Rngs(0))
    converters.save_pretrained(model, tmp_path)
    assert_same(model, reload(tmp_path), np.flip(images, -1).copy())
