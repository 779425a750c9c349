"""A few models of the survey, and whether it can tell a wrong model."""

import subprocess
import sys
from pathlib import Path

import pytest
import reporting

torch = pytest.importorskip("torch")
checking, libraries = pytest.importorskip("checking"), pytest.importorskip("libraries")

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("transformers", "vit"),
        ("timm", "test_convnext"),
        ("diffusers", "AutoencoderTiny"),
        pytest.param("transformers", "gemma3", marks=slow),  # it builds its masks with `vmap`
        pytest.param("transformers", "wavtokenizer_encoder", marks=slow),  # it computes its padding from buffers
        pytest.param("timm", "tf_mobilenetv3_large_minimal_100", marks=slow),
        pytest.param("diffusers", "FluxTransformer2DModel", marks=slow),
    ],
)
def test_a_model_of_the_survey(library, name, torch):
    pytest.importorskip(library)
    models = libraries.LIBRARIES[library]()
    if name not in models.names():
        pytest.skip(f"this version of {library} lacks it")
    checking.check(models.build(name))


class Faulty(torch.nn.Linear):
    """Its code for an export has a fault, as a wrong conversion would."""

    def forward(self, x):
        y = super().forward(x)
        return self.fault(y) if torch.compiler.is_exporting() else y


@pytest.mark.parametrize(
    ("fault", "tensor"), [(lambda y: 1.001 * y, "output"), (lambda y: y + 0.01 * (y - y.detach()), "weight")]
)
def test_a_small_fault_is_found(fault, tensor):
    source = Faulty(4, 5).eval()
    source.fault = fault
    with pytest.raises(checking.Wrong, match=f"`{tensor}` differs"):
        checking.check(libraries.Case(source, lambda batch: {"x": torch.randn(batch, 4)}))


@slow
def test_the_command_resumes(tmp_path):
    pytest.importorskip("transformers")
    results = tmp_path / "results.jsonl"
    reporting.append({"library": "transformers", "name": "bert", "outcome": "refused"}, results)
    command = [sys.executable, Path(__file__).parent, "transformers", "--match", "bert|vit", "--results", results]
    subprocess.run(command, check=True)
    outcomes = {name: result["outcome"] for (_, name), result in reporting.read(results).items()}
    assert outcomes == {"bert": "refused", "vit": "passed"}


def test_the_page_is_current():
    assert reporting.PAGE.read_text("utf-8") == reporting.page(), "Run `python tests/survey`."
