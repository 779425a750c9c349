"""MkDocs hooks that add the top-level pages and the notebooks to the site, and typeset its equations.

Links in the repository are relative to their file, so that they also work without the site. These hooks point them to
the site's pages. A notebook is shown with its results if `$EXECUTED_NOTEBOOKS` is a folder with a copy that has run.
"""

import html
import os
import posixpath
import re
from pathlib import Path

import latex2mathml.converter
import nbconvert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[\w./-]+(?=(?:#[\w-]+)?\))")
EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def site_path(path: str) -> str:
    """Where a file of the repository lies in the site."""
    return TOP_PAGES.get(path, path.removeprefix("docs/").replace(".ipynb", ".md"))


def with_site_links(markdown: str, path: str) -> str:
    """The text of the repository's file `path`, with its links pointing into the site."""

    def site_link(link: re.Match) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        return posixpath.relpath(site_path(target), posixpath.dirname(site_path(path)) or ".")

    return LINK.sub(site_link, markdown)


def notebook_files(notebook: Path) -> dict[str, str | bytes]:
    """A notebook's page and its pictures, by their paths in the site."""
    folder = Path(os.environ.get("EXECUTED_NOTEBOOKS", notebook.parent))
    markdown, resources = nbconvert.MarkdownExporter().from_filename(
        str(folder / notebook.name), resources={"unique_key": notebook.stem}
    )
    path = f"notebooks/{notebook.name}"
    pictures = {f"notebooks/{name}": content for name, content in resources["outputs"].items()}
    return {site_path(path): with_site_links(markdown, path), **pictures}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for page in files.documentation_pages():
        page.content_string = with_site_links(page.content_string, f"docs/{page.src_uri}")

    added: dict[str, str | bytes] = {}
    for path, page_path in TOP_PAGES.items():
        added[page_path] = with_site_links((ROOT / path).read_text("utf-8"), path)
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        added |= notebook_files(notebook)
    for script in [*ROOT.glob("scripts/*.py"), *ROOT.glob("benchmarks/*.py")]:  # the guides link to these
        added[script.relative_to(ROOT).as_posix()] = script.read_bytes()

    for path, content in added.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Drops the marks on code blocks that are meant for the tests."""
    return re.sub(r"^(```\w+) (notest|download|output)$", r"\1", markdown, flags=re.MULTILINE)


def on_page_content(content: str, **_: object) -> str:
    """Turns LaTeX into MathML, which browsers draw without a script."""

    def mathml(equation: re.Match) -> str:
        display = "block" if equation[1] == "div" else "inline"
        return latex2mathml.converter.convert(html.unescape(equation[2]), display=display)

    return EQUATION.sub(mathml, content)
