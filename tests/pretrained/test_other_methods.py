"""`methods=` for a model of transformers."""

import numpy as np
import pytest
from parity import assert_close, to_numpy

import converters

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from tiny_models import BY_KIND, inputs_for, tiny_model  # noqa: E402


@pytest.mark.slow
def test_each_tower_of_clip_runs_alone(rng, tmp_path):
    source = tiny_model("clip").eval()
    source.save_pretrained(tmp_path / "clip")
    model = converters.from_pretrained(tmp_path / "clip", methods=["get_text_features", "get_image_features"])
    inputs = inputs_for(source, BY_KIND["clip"].task, rng)
    calls = [
        ("get_text_features", ["input_ids"]),
        ("get_text_features", ["input_ids", "attention_mask"]),
        ("get_image_features", ["pixel_values"]),
    ]
    for method, names in calls:
        expected = getattr(source, method)(**{name: torch.as_tensor(inputs[name]) for name in names})
        actual = getattr(model, method)(**{name: np.asarray(inputs[name]) for name in names})
        assert_close(getattr(actual, "pooler_output", actual), to_numpy(getattr(expected, "pooler_output", expected)))
    converters.save_pretrained(model, tmp_path / "again")
