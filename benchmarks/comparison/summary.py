"""Speed-ups from a run's readings, as curves and as text."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from tabulate import tabulate

from .results import DENSE, OURS, SUITES, Layer, Point, Run

LIMIT = "hardware limit"
_MARGIN = 1.05


@dataclass
class Curve:
    name: str
    speedups: dict[int, float]  # by M
    layers: int


@dataclass
class Panel:
    suite: str
    format: str
    layers: int
    curves: list[Curve]


def _curve(name: str, speedups: Mapping[Point, float]) -> Curve | None:
    """The mean is over the same layers at every M, or a run cut short would bend the curve."""
    tokens = sorted({point.m for point in speedups})
    layers = {point.layer for point in speedups}
    whole = [each for each in layers if all(Point(m, *each) in speedups for m in tokens)]
    if not whole:
        return None
    means = {m: geometric_mean(speedups[Point(m, *each)] for each in whole) for m in tokens}
    return Curve(name, means, len(whole))


def _curves(run: Run, format: str, dense: Mapping[Point, float]) -> list[Curve]:
    times = {
        series.name: {point: reading.us for point, reading in series.readings().items()}
        for series in run.series
        if series.format == format
    }
    times[LIMIT] = {
        point: run.machine.least_us(point, reading.weight_bytes)
        for point, reading in run.readings(OURS, format).items()
    }
    curves = (
        _curve(name, {point: dense[point] / us[point] for point in us if point in dense})
        for name, us in times.items()
    )
    return [curve for curve in curves if curve]


def _suite(layer: Layer) -> str:
    return next((name for name, layers in SUITES.items() if layer in layers), "other")


def panels(run: Run) -> list[Panel]:
    suites: dict[str, dict[Point, float]] = {}
    for point, reading in run.readings(DENSE).items():
        suites.setdefault(_suite(point.layer), {})[point] = reading.us
    formats = dict.fromkeys(series.format for series in run.series if series.name != DENSE)
    return [
        Panel(suite, format, len({point.layer for point in dense}), curves)
        for suite, dense in suites.items()
        for format in formats
        if (curves := _curves(run, format, dense))
    ]


def faster_peers(run: Run) -> Iterator[tuple[str, str, int, int, int, float, float, float]]:
    for series in run.series:
        ours = run.readings(OURS, series.format)
        for point, theirs in series.readings().items():
            if point in ours and (ratio := ours[point].us / theirs.us) > _MARGIN:
                yield series.format, series.name, *point, ours[point].us, theirs.us, ratio


def _table(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return f"{title}:\n{tabulate(rows, headers, floatfmt='.2f')}" if rows else f"{title}: none"


def _speedup_table(run: Run) -> str:
    curves = [(panel, curve) for panel in panels(run) for curve in panel.curves]
    tokens = sorted({m for _, curve in curves for m in curve.speedups})
    return _table(
        f"Speed-up over {run.dtype}, geometric mean",
        ["suite", "format", "", "layers", *(f"M={m}" for m in tokens)],
        [
            [panel.suite, panel.format, curve.name, curve.layers, *map(curve.speedups.get, tokens)]
            for panel, curve in curves
        ],
    )


def text(run: Run) -> str:
    machine = run.machine
    failures = Counter(
        (series.name, series.format, result.failure)
        for series in run.series
        for result in series.results
        if result.failure
    )
    readings = [reading for series in run.series for reading in series.readings().values()]
    unsteady = sum(not reading.steady for reading in readings)
    parts = [
        f"{machine.device}, torch {machine.torch}: reads {machine.read_bytes_a_second / 1e12:.2f} "
        f"TB/s, multiplies at {machine.gemm_flops / 1e12:.0f} TFLOP/s",
        _speedup_table(run),
        _table(
            f"Peers that are over {_MARGIN - 1:.0%} faster",
            ["format", "peer", "M", "N", "K", "fpx µs", "peer µs", "ratio"],
            sorted(faster_peers(run)),
        ),
        "\n".join(
            [f"{len(readings)} shapes timed, {unsteady} of them unsteady; {failures.total()} not"]
            + [f"  {name} {format}, {n}: {why}" for (name, format, why), n in failures.items()]
        ),
    ]
    return "\n\n".join(parts)
