"""Draw the figures of a `benchmarks.reshard --json FILE` run. It needs matplotlib.

python -m benchmarks.plot FILE docs/performance/reshard.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import pyplot, ticker

COLOURS = {"xla": "#d55e00", "auto": "#0072b2", "collectives": "#009e73", "copy": "#777777"}
LABELS = {"xla": "XLA", "copy": "a local copy"}


def speed(axes: Any, rows: list[dict[str, Any]]) -> None:
    def ratio(row: dict[str, Any], system: str) -> float:
        return row["xla"]["seconds"] / row[system]["seconds"]

    rows = sorted(rows, key=lambda row: ratio(row, "auto"))
    axes.axhline(1, color=COLOURS["xla"], label="XLA")
    for system, marker in {"copy": "_", "collectives": "x", "auto": "."}.items():
        ratios = [ratio(row, system) for row in rows]
        axes.plot(ratios, marker, color=COLOURS[system], label=LABELS.get(system, system))
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.set(title="Speed over XLA", xlabel="problems, in the order of auto's speed-up")


def temporaries(axes: Any, rows: list[dict[str, Any]]) -> None:
    for system in ("xla", "collectives", "auto"):
        tiles = sorted(row[system]["temp"] / row["tile"] for row in rows)
        axes.plot(
            tiles, drawstyle="steps-mid", color=COLOURS[system], label=LABELS.get(system, system)
        )
    axes.set(title="Temporaries, in larger tiles", xlabel="problems, sorted for each system")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    rows = [row for row in json.loads(args.results.read_bytes()) if "xla" in row]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for draw, axes in zip((speed, temporaries), panels, strict=True):
        draw(axes, rows)
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.picture, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    main()
