"""Speed-up against M, as an SVG."""

import math
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import OURS, Run
from .summary import LIMIT, Panel, panels

_COLUMNS = 3
_PANEL_INCHES = 3.9, 3.0


def _draw_panel(axes: Axes, panel: Panel, colors: dict[str, str]) -> None:
    for curve in panel.curves:
        share = f" ({curve.layers} of {panel.layers} layers)" if curve.layers < panel.layers else ""
        axes.plot(
            list(curve.speedups),
            list(curve.speedups.values()),
            "--" if curve.name == LIMIT else ".-",
            color=colors[curve.name],
            linewidth=2.2 if curve.name == OURS else 1.1,
            label=curve.name + share,
        )
    axes.axhline(1, color="lightgray", zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_ylim(bottom=0)
    axes.set(title=f"{panel.format}, {panel.suite} layers", xlabel="tokens (M)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=7, loc="upper right")


def draw(run: Run, path: Path) -> None:
    if not (drawn := panels(run)):
        raise ValueError("there is nothing to draw: no shape was timed beside the 16-bit linear")
    names = dict.fromkeys([OURS, *(curve.name for panel in drawn for curve in panel.curves)])
    names.pop(LIMIT, None)
    colors = {name: f"C{index}" for index, name in enumerate(names)} | {LIMIT: "gray"}
    columns = min(_COLUMNS, len(drawn))
    rows = math.ceil(len(drawn) / columns)
    width, height = _PANEL_INCHES
    # Text stays text, which keeps the file small, and the same run gives the same bytes.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fpx", "font.size": 9}):
        figure = Figure((width * columns, height * rows), layout="constrained")
        figure.suptitle(run.machine.device)
        figure.supylabel(f"speed-up over {run.dtype}")
        for index, panel in enumerate(drawn):
            _draw_panel(figure.add_subplot(rows, columns, index + 1), panel, colors)
        figure.savefig(path, format="svg", metadata={"Date": None})
