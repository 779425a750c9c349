"""Draws training speed as a chart. `fine_tuning.py --chart FILE` calls this with the results that it has just measured.

`python benchmarks/chart.py` draws the README's chart again, from the results that docs/performance.md records.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
CHART = DOCS / "speed.svg"
PEERS = {"Speed-up over PyTorch": "PyTorch", "Over `torch.compile`": "torch.compile"}
"""By the titles of their columns."""

Speedups = Mapping[str, Mapping[str, float]]
"""For each workload, each peer's time divided by ours."""


def draw(speedups: Speedups, hardware: str, path: Path) -> None:
    """One panel for each peer, with a bar for each workload that the peer can run."""
    import matplotlib.pyplot as plt  # only the chart needs it

    names = [name.replace("`", "") for name in speedups]
    figure, panels = plt.subplots(
        ncols=len(PEERS), sharex=True, sharey=True, figsize=(9, 0.8 + 0.25 * len(names)), layout="constrained"
    )
    for panel, (peer, title) in zip(panels, PEERS.items(), strict=True):
        measured = {row: ratios[peer] for row, ratios in enumerate(speedups.values()) if peer in ratios}
        # A bar starts at 1, which is the peer's speed. On a log scale, twice as fast is as long as twice as slow.
        bars = panel.barh(list(measured), [ratio - 1 for ratio in measured.values()], left=1, color="#4051b5")
        panel.bar_label(bars, [f"{ratio:.2f}x" for ratio in measured.values()], padding=3, fontsize=9)
        panel.set_xscale("log")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(f"Compared with {title}", loc="left", fontsize=10)
        panel.tick_params(which="both", left=False, bottom=False, labelbottom=False)
        panel.spines[:].set_visible(False)
    shown = [1, *(ratios[peer] for ratios in speedups.values() for peer in PEERS if peer in ratios)]
    panels[0].set_xlim(0.97 * min(shown), 1.35 * max(shown))  # with room for the labels
    panels[0].set_yticks(range(len(names)), names, fontsize=9)
    panels[0].invert_yaxis()
    figure.suptitle(f"Speed of a fine-tuning step in fusedops, on {hardware} (log scale)", fontsize=11)

    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # the same results then give the same file
        figure.savefig(path, metadata={"Date": None})


def speedups_in(rows: Iterable[Mapping[str, str]]) -> Speedups:
    """Each row maps the titles of the columns to its cells."""
    return {row["Job"]: {peer: float(row[peer]) for peer in PEERS if row[peer] != "-"} for row in rows}


def recorded_speedups() -> Speedups:
    """From the first table under "Fine-tuning jobs"."""
    section = (DOCS / "performance.md").read_text("utf-8").partition("## Fine-tuning jobs")[2]
    table = next(paragraph for paragraph in section.split("\n\n") if paragraph.startswith("|"))
    titles, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return speedups_in(dict(zip(titles, row, strict=True)) for row in rows)


if __name__ == "__main__":
    draw(recorded_speedups(), "2 cores of a Zen 5", CHART)
