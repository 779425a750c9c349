"""Runs the examples in the docstrings, the README and docs/.

A page's `python` blocks run in order, in one namespace and an empty folder. The page stops, as skipped, at the first
block that imports an optional package which is not installed. A fence that says `python notest` is left out.
A `text output` block right after a `python` block holds the start of what that block prints.
"""

import ast
import contextlib
import doctest
import importlib
import inspect
import re
import runpy
import sys
from pathlib import Path

import chart
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import converters
import fusedops

ROOT = Path(__file__).parents[1]
OPTIONAL = {"torch", "paddle", "onnx", "onnxruntime", "sklearn", "transformers", "qwix", "diffusers"}
BLOCK = re.compile(r"^```python\n(.*?)^```(?:\n\n```text output\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
IMPORTED = {"converters": converters, "fusedops": fusedops, "jax": jax, "jnp": jnp, "nnx": nnx, "np": np}
"""What the API pages say that the docstrings' examples have imported."""
ALL_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [
    pytest.param(page, marks=pytest.mark.slow if "import transformers" in "".join(code) else ())
    for page in ALL_PAGES
    if (code := [block[1] for block in BLOCK.finditer(page.read_text("utf-8"))])
]
SOURCES = [path for package in ("fusedops", "converters") for path in sorted((ROOT / package).rglob("*.py"))]
MODULES = [
    pytest.param(
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"),
        marks=pytest.mark.slow if ">>> import transformers" in text else (),  # each takes several seconds to convert
    )
    for path in SOURCES
    if ">>> " in (text := path.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def as_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paddle = sys.modules.get("paddle")  # it numbers its layers across a whole process
    with jax.numpy_rank_promotion("allow"), paddle.utils.unique_name.guard() if paddle else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    module = importlib.import_module(name)
    for package in OPTIONAL.intersection(re.findall(r">>> (?:import|from) (\w+)", inspect.getsource(module))):
        pytest.importorskip(package)
    results = doctest.testmod(module, extraglobs=IMPORTED, verbose=False)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("package", [converters, fusedops, fusedops.mmdnn, fusedops.quant], ids=lambda p: p.__name__)
def test_every_public_name_has_an_example(package):
    public = {name: getattr(package, name) for name in package.__all__}
    without = [name for name, value in public.items() if not inspect.ismodule(value) and ">>> " not in value.__doc__]
    assert without == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, capsys):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]  # so that a trace gives the page's line
        try:
            exec(compile(source, page, "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL:
                raise
            pytest.skip(f"the rest of the page needs {error.name}")
        printed, expected = capsys.readouterr().out, block[2] or ""
        assert printed[: len(expected)] == expected


@pytest.mark.download
def test_the_readme_fine_tunes_a_released_model():
    transformers = pytest.importorskip("transformers")
    example = re.search(r"```python download\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    namespace = {}
    exec(example, namespace)
    tuned = transformers.AutoModelForSequenceClassification.from_pretrained("tuned")
    inputs = namespace["batch"].convert_to_tensors("pt")
    assert tuned(**inputs).logits.argmax(-1).tolist() == [1, 0]


@pytest.mark.download
def test_released_models_of_other_libraries_go_home():
    pytest.importorskip("timm")
    pytest.importorskip("sentence_transformers")
    blocks = re.findall(r"```python download\n(.*?)```", (ROOT / "docs" / "libraries.md").read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("".join(blocks), {})  # they compare the outputs themselves


@pytest.mark.parametrize("script", ["list_operators.py", "list_architectures.py"])
def test_generated_pages_are_current(script):
    defined = runpy.run_path(ROOT / "scripts" / script)
    assert defined["PAGE"].read_text("utf-8") == defined["page"](), f"Run scripts/{script}."


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"(?<![\w`\]])\[[^\]]+\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_troubleshooting_quotes_real_messages():
    """A message is a heading or a table cell in italics, in which `…` stands for a name or a number."""
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    page = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")
    messages = re.findall(r"^(?:###|\|) \*(.+?)\*", page, re.MULTILINE)
    assert len(messages) > 30
    assert [part for message in messages for part in message.split("…") if part.strip() not in strings] == []


def test_the_chart_shows_the_recorded_speed():
    labels = re.findall(r">([\d.]+)x</text>", chart.CHART.read_text("utf-8"))
    rows = chart.recorded_speedups().values()
    assert len(rows) >= 10
    recorded = [f"{row[peer]:.2f}" for peer in chart.PEERS for row in rows if peer in row]
    assert labels == recorded, "Run benchmarks/chart.py."
