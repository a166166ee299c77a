"""Draw the training curves of runs side by side, as one SVG."""

from __future__ import annotations

import argparse
import json
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from matplotlib import pyplot

PANELS = {"sft_loss": "SFT loss", "reward": "GRPO reward of the rollouts"}
# A step has few prompts, so each point is the mean of this share of a run's steps.
SMOOTHING = 0.15


def curve(run: Path, metric: str) -> tuple[list[float], list[float]]:
    """The minutes of training so far, and the metric's running mean, at each step that has it."""
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    minutes = accumulate(record.get("seconds/step", 0) / 60 for record in records)
    timed = zip(minutes, records, strict=True)
    points = [(at, record[metric]) for at, record in timed if metric in record]
    width = max(1, round(SMOOTHING * len(points)))
    windows = [points[end - width : end] for end in range(width, len(points) + 1)]
    return (
        [fmean(at for at, _ in window) for window in windows],
        [fmean(value for _, value in window) for window in windows],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders, named in the legend")
    parser.add_argument("--out", type=Path, required=True, help="the SVG file to write")
    options = parser.parse_args()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "curves"})
    figure, axes = pyplot.subplots(1, len(PANELS), figsize=(10, 3.8), layout="constrained")
    for panel, (metric, title) in zip(axes, PANELS.items(), strict=True):
        for number, run in enumerate(options.runs):
            minutes, values = curve(run, metric)
            if values:
                panel.plot(minutes, values, label=run.name, color=f"C{number}")
        panel.set(title=title, xlabel="minutes of training")
        panel.grid(alpha=0.3)
        panel.legend()
    figure.savefig(options.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
