"""Draw the charts in docs/images from the results in docs/results, which `aule bench --json` wrote."""

import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

DOCS = Path(__file__).resolve().parent.parent / "docs"
INK, ORANGE, BLUE = "#202124", "#e08a1e", "#3b6ea5"
# Text stays text, and the same results give the same file.
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "aule", "axes.spines.top": False, "axes.spines.right": False}


def speed(bench: dict[str, Any]) -> Figure:
    rows, figure = bench["results"], Figure(figsize=(6.6, 3.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row["workload"] for row in rows], [row["ratio"] for row in rows], color=ORANGE)
    axes.bar_label(bars, fmt="{:.2f}x", padding=3)
    axes.axvline(1, color=INK, linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set(title=f"Exact attention on {bench['device']}", xlabel="Speed against torch's default SDPA")
    return figure


def quality(bench: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(6.6, 3.8), layout="constrained")
    axes = figure.subplots()
    for precision, colour in (("exact", ORANGE), ("int8", BLUE)):
        rows = [row for row in bench["results"] if row["precision"] == precision and not row["max_error"]]
        ratios, errors = ([row[column] for row in rows] for column in ("ratio", "error"))
        axes.plot(ratios, errors, "o-", color=colour, label=f'precision="{precision}"')
        for row in rows if precision == "exact" else ():
            point = row["ratio"], row["error"]
            axes.annotate(f"sparsity {row['sparsity']:g}", point, (8, -8), textcoords="offset points")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.margins(x=0.25)
    axes.legend(frameon=False)
    axes.set(title=f"Fast modes on {bench['device']}", xlabel="Speed against torch", ylabel="Error on a video's heads")
    return figure


def draw(folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        for chart in (speed, quality):
            bench = json.loads((DOCS / "results" / f"{chart.__name__}.json").read_bytes())
            chart(bench).savefig(folder / f"{chart.__name__}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(DOCS / "images")
