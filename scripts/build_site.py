"""Builds the documentation site in `site/`, with Zensical. It fails on a broken link.

Zensical reads one folder, so this first gathers the guides, the top-level pages and the notebooks there. Their links
are relative to their files, so that they also work without the site, and are pointed to the site's pages on the way. A
notebook is shown with its results if `$EXECUTED_NOTEBOOKS` is a folder with a copy that has run.
"""

import html
import os
import posixpath
import re
import shutil
import subprocess
import sys
from pathlib import Path

import latex2mathml.converter
import nbconvert
import nbformat
import yaml

ROOT = Path(__file__).parents[1]
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[\w./-]+(?=(?:#[\w-]+)?\))")
TEST_MARK = re.compile(r"^( *```\w+) (notest|download|output)$", re.MULTILINE)
PROGRESS_BAR = "application/vnd.jupyter.widget-view+json"
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def site_path(path: str) -> str:
    """Where a file of the repository lies in the site."""
    return TOP_PAGES.get(path, path.removeprefix("docs/").replace(".ipynb", ".md"))


def target_of(link: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link))


def as_page(markdown: str, path: str) -> str:
    """The text of the repository's file `path`, with links into the site, and without the marks for the tests."""

    def site_link(link: re.Match) -> str:
        return posixpath.relpath(site_path(target_of(link[0], path)), posixpath.dirname(site_path(path)) or ".")

    return TEST_MARK.sub(r"\1", LINK.sub(site_link, markdown))


def is_result(output: dict) -> bool:
    """Whether a cell's output is neither a progress bar nor a library's warning, which has the builder's paths."""
    return PROGRESS_BAR not in output.get("data", {}) and output.get("name") != "stderr"


def notebook_files(notebook: Path) -> dict[str, str | bytes]:
    """A notebook's page and its pictures, by their paths in the site."""
    folder = Path(os.environ.get("EXECUTED_NOTEBOOKS", notebook.parent))
    contents = nbformat.read(folder / notebook.name, as_version=4)
    for cell in contents.cells:
        if "outputs" in cell:
            cell.outputs = list(filter(is_result, cell.outputs))
    markdown, resources = nbconvert.MarkdownExporter().from_notebook_node(contents, {"unique_key": notebook.stem})
    path = f"notebooks/{notebook.name}"
    pictures = {f"notebooks/{name}": content for name, content in resources["outputs"].items()}
    return {site_path(path): as_page(markdown, path), **pictures}


def site_files() -> dict[str, str | bytes]:
    """All that the site is made from, by the paths in the site."""
    files: dict[str, str | bytes] = {}
    scripts = [*ROOT.glob("scripts/*.py"), *ROOT.glob("benchmarks/*.py")]  # the guides link to these
    for file in [*ROOT.glob("docs/*.*"), *map(ROOT.joinpath, TOP_PAGES), *scripts]:
        path = file.relative_to(ROOT).as_posix()
        files[site_path(path)] = as_page(file.read_text("utf-8"), path) if file.suffix == ".md" else file.read_bytes()
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        files |= notebook_files(notebook)
    return files


def with_mathml(content: str) -> str:
    """Turns a page's LaTeX into MathML, which browsers draw without a script."""

    def mathml(equation: re.Match) -> str:
        display = "block" if equation[1] == "div" else "inline"
        return latex2mathml.converter.convert(html.unescape(equation[2]), display=display)

    return EQUATION.sub(mathml, content)


def check(files: dict[str, str | bytes], navigation: list) -> None:
    """Zensical checks the links to pages, anchors and pictures, but neither its navigation nor links to other files."""
    pages = {path: text for path, text in files.items() if isinstance(text, str)}
    if unmatched := pages.keys() ^ set(re.findall(r"[\w/-]+\.md", str(navigation))):
        sys.exit(f"The pages and the `nav` in mkdocs.yml differ by {sorted(unmatched)}.")
    for path, text in pages.items():
        if broken := [link for link in LINK.findall(text) if target_of(link, path) not in files]:
            sys.exit(f"{path} links to {broken}, which the site does not have.")


def main() -> None:
    config = yaml.safe_load((ROOT / "mkdocs.yml").read_text("utf-8"))
    files, folder = site_files(), ROOT / config["docs_dir"]
    check(files, config["nav"])
    shutil.rmtree(folder, ignore_errors=True)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content.encode() if isinstance(content, str) else content)
    if status := subprocess.run(
        [sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT
    ).returncode:
        sys.exit(status)
    for page in ROOT.glob("site/**/*.html"):
        page.write_text(with_mathml(page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
