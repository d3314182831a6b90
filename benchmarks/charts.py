"""Draw the charts of docs/benchmarks.md from the results that have been recorded."""

import json
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.measure import results_folder

CHARTS = Path(__file__).parent.parent / "docs/charts"
OURS, OTHERS, LIMITS = "#2b7a3d", "#8a94a0", "#d5d9de"


def results(pattern):
    merged = {}
    for path in sorted(results_folder().glob(pattern)):
        merged |= json.loads(path.read_text())["results"]
    return merged


def precision_panels():
    panels = {}
    for name, row in results("precisions.json").items():
        network, precision = name.split()
        if times := row.get("latency_ms"):
            bar = {"median": times["p50"], "low": times["p50"], "high": times["p99"]}
            panels.setdefault(f"{network}, ms (line: to p99)", {})[precision] = bar
    return panels


def draw(name, panels, columns):
    """One panel for each measure, with a bar for each median and a line for its range."""
    if not panels:
        return
    rows = -(-len(panels) // columns)
    height = rows * (0.8 + 0.26 * max(map(len, panels.values())))
    figure, _ = plt.subplots(rows, columns, figsize=(10, height), layout="constrained")
    for axes, (title, bars) in zip(figure.axes, panels.items(), strict=False):
        for place, (label, bar) in enumerate(bars.items()):
            ours = label.startswith(("engine_cache", "fp", "bf", "int"))
            colour = OURS if ours else LIMITS if label.startswith("bare") else OTHERS
            axes.barh(place, bar["median"], color=colour)
            axes.plot([bar["low"], bar["high"]], [place, place], color="black", linewidth=1)
            axes.text(bar["high"], place, f" {bar['median']:.3g}", va="center")
        axes.set_yticks(range(len(bars)), bars)
        axes.set_xlim(0, 1.2 * max(bar["high"] for bar in bars.values()))
        axes.invert_yaxis()
        axes.set_title(textwrap.fill(title, 32), loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    CHARTS.mkdir(exist_ok=True)
    figure.savefig(CHARTS / f"{name}.svg", metadata={"Date": None})


def main():
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "charts", "font.size": 9})
    draw("start", results("start_*.json"), columns=3)
    draw("inference", results("inference.json"), columns=2)
    draw("precisions", precision_panels(), columns=3)
    calibration = results("calibration_gpu.json").get("seconds for 512 images")
    draw("calibration", calibration and {"ResNet-50, 512 images, s": calibration}, columns=1)


if __name__ == "__main__":
    main()
