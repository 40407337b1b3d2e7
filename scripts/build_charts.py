"""Draw the charts in docs/images from the tables of docs/performance.md."""

import math
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
WIDTH, INK, RULE, OURS = 640, "#202124", "#c4c7c5", "#e08a1e"


def table(heading: str) -> list[dict[str, str]]:
    """The first one under that heading."""
    section = (DOCS / "performance.md").read_text(encoding="utf-8").split(f"## {heading}\n")[1]
    lines = section[section.index("\n|") + 1 :].split("\n\n")[0].splitlines()
    titles, _, *rows = (each.strip("|").split("|") for each in lines)
    return [{title.strip(): cell.strip() for title, cell in zip(titles, row, strict=True)} for row in rows]


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def line(x: float, y: float, to_x: float, to_y: float, colour: str = RULE) -> str:
    return f'<path d="M{x:.0f} {y:.0f}L{to_x:.0f} {to_y:.0f}" stroke="{colour}"/>'


def picture(height: int, title: str, parts: list[str]) -> str:
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" {style}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', text(16, 24, title), *parts, "</svg>\n"])


def speed() -> str:
    rows, left, top, pitch = table("Exact attention"), 100, 40, 24
    unit = (WIDTH - left - 60) / max(float(row["Ratio"]) for row in rows)
    parts, bottom = [], top + pitch * len(rows)
    for index, row in enumerate(rows):
        y, length = top + pitch * index, unit * float(row["Ratio"])
        parts += [text(left - 8, y + 14, row["Workload"], "end"), text(left + length + 6, y + 14, f"{row['Ratio']}x")]
        parts += [f'<rect x="{left}" y="{y}" width="{length:.0f}" height="18" fill="{OURS}"/>']
    parts += [line(left + unit, top - 4, left + unit, bottom, INK), text(left + unit, bottom + 16, "torch", "middle")]
    return picture(bottom + 28, "Exact attention: speed against torch's default SDPA", parts)


def quality() -> str:
    points = sorted((float(row["Ratio"]), float(row["Error"]), row["Mode"]) for row in table("Fast modes"))
    left, bottom, per_error, fastest = 60, 300, 2000, math.ceil(points[-1][0])
    per_ratio = (WIDTH - left - 110) / (fastest - 1)  # the rest is for the last label
    parts = [text(WIDTH - 16, bottom + 38, "Speed against torch", "end")]
    parts += [text(left + per_ratio * (tick - 1), bottom + 18, f"{tick}x", "middle") for tick in range(1, fastest + 1)]
    for error in (0, 0.04, 0.08, 0.12):
        y = bottom - per_error * error
        parts += [line(left, y, WIDTH - 16, y), text(left - 8, y + 4, f"{error:g}", "end")]
    for index, (ratio, error, mode) in enumerate(points):
        x, y = left + per_ratio * (ratio - 1), bottom - per_error * error
        crowded = any(abs(error - other) < 0.008 for _, other, _ in points[index + 1 :])
        parts += [f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" fill="{OURS}"/>']
        parts += [text(x - 9, y - 3, mode, "end") if crowded else text(x + 9, y - 3, mode)]
    return picture(bottom + 50, "Fast modes: relative error on real activations", parts)


def charts() -> dict[str, str]:
    return {"speed.svg": speed(), "quality.svg": quality()}


if __name__ == "__main__":
    for name, drawing in charts().items():
        (DOCS / "images" / name).write_text(drawing, encoding="utf-8")
