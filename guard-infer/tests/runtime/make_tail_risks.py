"""Writes tail risks by NumPy: tail_risks.json over candidates, rating_tails.json over ratings."""

import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np


def write(name: str, cases: list[dict[str, object]]) -> None:
    lines = ",\n".join(json.dumps(case) for case in cases)
    Path(__file__).with_name(name).write_text(f"[\n{lines}\n]\n")


def over_candidates() -> list[dict[str, object]]:
    """With the tail's start in exact fractions."""
    random = np.random.default_rng(0)
    cases: list[dict[str, object]] = []
    # 0.28 * 25 and 0.56 * 25 are just over a whole number in floating point.
    shapes = [(1, "0.75"), (4, "0.75"), (5, "0"), (6, "1"), (8, "0.6"), (25, "0.28"), (25, "0.56")]
    for count, alpha in shapes:
        costs = random.random(count).round(2)
        ranks = np.arange(1, count + 1)
        tail = ranks >= math.ceil(Fraction(alpha) * count)
        spectra = {
            "'constant'": np.ones(count),
            "{ power = 2 }": (ranks / count) ** 2,
            "{ exponential = 4 }": np.exp(4 * ranks / count),
        }
        risks = {
            spectrum: float(np.average(np.sort(costs)[tail], weights=weights[tail]))
            for spectrum, weights in spectra.items()
        }
        cases.append({"alpha": float(alpha), "costs": costs.tolist(), "tail_risks": risks})
    return cases


def over_ratings() -> list[dict[str, object]]:
    """The quantile function times the spectrum, by Gauss-Legendre quadrature over each rating."""
    nodes, node_weights = np.polynomial.legendre.leggauss(20)
    cases: list[dict[str, object]] = []
    for alpha, ratings in [
        (0.75, [1.0, 0.0, 0.0]),
        (0.75, [0.95, 0.03, 0.02]),
        (0.75, [0.6, 0.3, 0.1]),
        (0.75, [0.75, 0.0, 0.25]),
        (0.5, [0.1, 0.2, 0.7]),
        (0.0, [0.5, 0.3, 0.2]),
        (0.0, [0.0, 1.0, 0.0]),
        (0.99, [0.996, 0.003, 0.001]),
    ]:
        edges = np.clip(np.cumsum([0, *ratings]), alpha, 1)
        widths = np.diff(edges)[:, None]
        ranks = edges[:-1, None] + widths * (nodes + 1) / 2
        spectra = {
            "'constant'": np.ones_like(ranks),
            "{ power = 2 }": ranks**2,
            "{ exponential = 4 }": np.exp(4 * ranks),
        }
        risks = {
            spectrum: float(np.average([0, 0.5, 1], weights=(weights * widths) @ node_weights))
            for spectrum, weights in spectra.items()
        }
        cases.append({"alpha": alpha, "ratings": ratings, "tail_risks": risks})
    return cases


def main() -> None:
    write("tail_risks.json", over_candidates())
    write("rating_tails.json", over_ratings())


if __name__ == "__main__":
    main()
