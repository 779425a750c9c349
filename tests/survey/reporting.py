"""Keeps the survey's results, and writes them into the docs."""

import collections
import json
import re
import textwrap
from pathlib import Path

RESULTS = Path(__file__).with_name("results.jsonl")
PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"
FAILURES = ("refused", "error", "unclear", "wrong")

_START = "<!-- The rest is written by `python tests/survey`. -->\n"
_CAUSES = {
    r"grid_thw\S* fixed|fixed at 32": "A grid of patches decides the shapes, so the batch is fixed at the example's",
    r"shape\[0\]` fixed": "The code loops over the batch, or needs its size as a Python number, so that is fixed",
    r"tensor's value|depends on": "The code branches on a tensor's value, or takes a size from one",
    r"not supported": "An operator is missing",
    r"too much time": "The check takes over a minute, or over 6 GB",
    r", but (other|PyTorch)": "The results miss the tolerance, but rounding may explain that",
    r"differs by|is missing|is finite": "The results differ",
    r"": "Another cause, which `tests/survey/results.jsonl` gives",
}


def read(path=RESULTS):
    """The last result for each library and name."""
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return {(result["library"], result["name"]): result for result in map(json.loads, lines)}


def append(result, path):
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps(result), file=file)


def tidy(path):
    """Leaves one line for each model, in order."""
    path.write_text("".join(f"{json.dumps(result)}\n" for _, result in sorted(read(path).items())), "utf-8")


def page():
    libraries = collections.defaultdict(list)
    for (library, _), result in sorted(read().items()):
        libraries[library].append(result)
    lines = [
        "| Library | Built | Pass | Refused | Other errors | Unclear | Wrong | Not built |",
        "|---|---|---|---|---|---|---|---|",
        *(_counts(library, results) for library, results in libraries.items()),
    ]
    for library, results in libraries.items():
        lines += ["", f"## {library}", "", *_details(results)]
    return PAGE.read_text("utf-8").partition(_START)[0] + _START + "\n" + "\n".join(lines) + "\n"


def _counts(library, results):
    counts = collections.Counter(result["outcome"] for result in results)
    built = len(results) - counts["not built"]
    passed = f"{counts['passed']} ({counts['passed'] / max(built, 1):.1%})"
    cells = [library, built, passed, *(counts[outcome] for outcome in FAILURES), counts["not built"]]
    return f"| {' | '.join(map(str, cells))} |"


def _details(results):
    groups = collections.defaultdict(list)
    for result in results:
        if result["outcome"] in FAILURES:
            cause = next(cause for pattern, cause in _CAUSES.items() if re.search(pattern, result["detail"]))
            groups[cause].append(result)
    if groups:
        yield from ("| Why it fails | Models |", "|---|---|")
        for cause, failed in sorted(groups.items(), key=lambda group: -len(group[1])):
            yield f"| {cause} | {_names(failed)} |"
        yield ""
    passed = [result for result in results if result["outcome"] == "passed"]
    lists = {
        "These pass, but refuse inputs that are twice as long as the example": [x for x in passed if "detail" in x],
        "These are not built": [result for result in results if result["outcome"] == "not built"],
    }
    paragraphs = [f"{title}: {_names(listed)}." for title, listed in lists.items() if listed]
    yield "\n\n".join(textwrap.fill(text, 120, break_on_hyphens=False) for text in paragraphs)


def _names(results):
    return ", ".join(f"`{result['name']}`" for result in results)
