"""Samples, the targets that are ratios of them, and their table, JSON and plot."""

from __future__ import annotations

import json
import math
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20


@dataclass
class Figure:
    unit: str
    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def p95(self) -> float:
        """By nearest rank, so with fewer than 20 samples it is the worst."""
        return sorted(self.samples)[math.ceil(0.95 * len(self.samples)) - 1]


@dataclass(frozen=True)
class Target:
    """The median of `figure`, divided by that of `over` if there is one, against a bound."""

    title: str
    figure: str
    over: str | None = None
    at_most: float | None = None
    at_least: float | None = None


@dataclass
class Report:
    host: dict[str, str]
    figures: dict[str, Figure] = field(default_factory=dict)

    def add(self, name: str, value: float, unit: str = "s") -> None:
        self.figures.setdefault(name, Figure(unit)).samples.append(value)
        print(f"  {name}: {value:.4g} {unit}", file=sys.stderr, flush=True)

    def judge(self, targets: list[Target]) -> list[tuple[str, str, str, bool]]:
        """Each target whose figures were taken: its title, its bound, the result, and whether it is met."""
        verdicts = []
        for target in targets:
            if target.figure not in self.figures or (target.over and target.over not in self.figures):
                continue
            figure = self.figures[target.figure]
            value = figure.median / (self.figures[target.over].median if target.over else 1)
            unit = "x" if target.over else f" {figure.unit}"
            bound = f"≤ {target.at_most:g}" if target.at_most is not None else f"≥ {target.at_least:g}"
            met = (target.at_least or -math.inf) <= value <= (target.at_most or math.inf)
            verdicts.append((target.title, bound + unit, f"{value:.3g}{unit}", met))
        return verdicts

    def markdown(self, targets: list[Target]) -> str:
        lines = [f"{name}: {value}  " for name, value in self.host.items()]
        lines += ["", "| Target | Bound | Measured | |", "|---|---|---|---|"]
        lines += [
            f"| {a} | {b} | {c} | {'met' if met else '**missed**'} |" for a, b, c, met in self.judge(targets)
        ]
        lines += ["", "| Figure | Median | p95 | Samples |", "|---|---|---|---|"]
        for name, figure in self.figures.items():
            lines.append(
                f"| {name} | {figure.median:.3g} {figure.unit} | {figure.p95:.3g} | {len(figure.samples)} |"
            )
        return "\n".join(lines)

    def json(self, targets: list[Target]) -> str:
        figures = {
            name: {"unit": figure.unit, "median": figure.median, "p95": figure.p95, "samples": figure.samples}
            for name, figure in self.figures.items()
        }
        keys = ("target", "bound", "measured", "met")
        verdicts = [dict(zip(keys, verdict, strict=True)) for verdict in self.judge(targets)]
        return json.dumps({"host": self.host, "figures": figures, "targets": verdicts})

    def plot(self, path: Path, sizes: list[int], clones: list[int]) -> None:
        from matplotlib.figure import Figure as Canvas

        panels = [
            (
                "Saving",
                "MiB held",
                sizes,
                ["first snapshot", "next snapshot", "dill dump", "Kishu commit"],
                "{}, {} MiB",
            ),
            (
                "Going back, to the next reply",
                "MiB held",
                sizes,
                ["restore", "floor restore", "dill load"],
                "{}, {} MiB",
            ),
            ("Forking a trivial cell, 512 MiB held", "clones", clones, ["fork", "floor fork"], "{} of {}"),
        ]
        canvas = Canvas(figsize=(11, 3.9), layout="constrained")
        for axes, (title, across, places, lines, naming) in zip(canvas.subplots(1, 3), panels, strict=True):
            for line in lines:
                taken = [(n, self.figures.get(naming.format(line, place))) for n, place in enumerate(places)]
                if points := [(n, figure.median) for n, figure in taken if figure]:
                    ours = not line.startswith(("floor", "dill", "Kishu"))
                    axes.plot(*zip(*points, strict=True), "o-" if ours else "o--", label=line, markersize=4)
            axes.set(title=title, xlabel=across, ylabel="seconds (median)", yscale="log")
            axes.set_xticks(range(len(places)), map(str, places))
            axes.spines[["top", "right"]].set_visible(False)
            if axes.lines:
                axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
        canvas.suptitle(self.host["VMM"], fontsize=10)
        canvas.savefig(path, dpi=90)
