"""Rows as a Markdown table, as JSON and as a chart."""

import dataclasses
import json
import os
import platform
import statistics
from pathlib import Path

from bench.harness import Row

VERDICTS = {True: "met", False: "**missed**", None: ""}
COLOURS = {True: "#2a7f62", False: "#c0392b", None: "#7f8c8d"}


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(samples: list[float], unit: str) -> str:
    """The median, and the range where there are several rounds."""
    if not samples:
        return ""
    extent = f" ({figure(min(samples))} to {figure(max(samples))})" if len(samples) > 1 else ""
    return f"{figure(statistics.median(samples))} {unit}{extent}"


def table(rows: list[Row]) -> str:
    lines = ["| | Slotwise | Peer | Ratio | Target |", "|---|---|---|---|---|"]
    for row in rows:
        peer = f"{row.peer_name}: {spread(row.peer, row.unit)}" if row.peer else ""
        ratio = f"{figure(row.value)}" if row.peer else ""
        target = f"{row.target}, {VERDICTS[row.met]}" if row.target else ""
        lines.append(f"| {row.name} | {spread(row.subject, row.unit)} | {peer} | {ratio} | {target} |")
    return "\n".join(lines + [f"\n{row.name}: {row.note}" for row in rows if row.note])


def hardware() -> dict[str, object]:
    described = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    return {
        "processor": described[0].partition(":")[2].strip() if described else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "python": platform.python_version(),
    }


def save(rows: list[Row], stem: Path) -> None:
    results = [dataclasses.asdict(row) | {"value": row.value, "met": row.met} for row in rows]
    stem.with_suffix(".json").write_text(json.dumps({"hardware": hardware(), "rows": results}, indent=2))
    stem.with_suffix(".md").write_text(table(rows) + "\n")
    if compared := [row for row in rows if row.peer]:
        chart(compared, stem.with_suffix(".png"))


def chart(rows: list[Row], path: Path) -> None:
    """A bar from 1 to each ratio, with a whisker over Slotwise's own rounds."""
    from matplotlib.figure import Figure

    page = Figure(figsize=(11, 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = page.subplots()
    for place, row in enumerate(rows):
        peer = statistics.median(row.peer)
        low, high = min(row.subject) / peer, max(row.subject) / peer
        axes.barh(place, row.value - 1, left=1, color=COLOURS[row.met])
        axes.plot([low, high], [place, place], color="black", linewidth=1)
        axes.annotate(f" {figure(row.value)} {row.target}", (max(high, 1), place), va="center", fontsize=9)
    axes.set_yticks(
        range(len(rows)), [f"{row.name}\n{row.unit}, over {row.peer_name}" for row in rows], fontsize=8
    )
    axes.set(xscale="log", xlabel="Slotwise over its peer, medians of one run")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.2)
    axes.invert_yaxis()
    page.savefig(path, dpi=110)
