"""What a run records, and its JSON. Nothing here needs torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch_fpx_backend._cli.bench import DECODE_LAYERS, SDXL_SHAPES

DENSE, OURS = "16-bit", "fpx"

Layer = tuple[int, int]  # N and K
SUITES: dict[str, list[Layer]] = {
    "decode": [*DECODE_LAYERS],
    "sdxl": [(n, k) for _, n, k in SDXL_SHAPES],
}


class Point(NamedTuple):
    m: int
    n: int
    k: int

    @property
    def layer(self) -> Layer:
        return self.n, self.k


@dataclass
class Reading:
    us: float
    # False if the two shortest timings did not agree, as when another program uses the GPU.
    steady: bool
    weight_bytes: int


@dataclass
class Result:
    """A reading, or the reason that there is none."""

    point: Point
    reading: Reading | None = None
    error: float | None = None
    failure: str | None = None


@dataclass
class Series:
    """One library's results for one of our formats."""

    name: str
    format: str
    version: str | None
    setup: str
    results: list[Result] = field(default_factory=list)

    def readings(self) -> dict[Point, Reading]:
        return {result.point: result.reading for result in self.results if result.reading}


@dataclass
class Machine:
    device: str
    torch: str
    read_bytes_a_second: float
    gemm_flops: float

    def least_us(self, point: Point, weight_bytes: int) -> float:
        """The time to read the weight or to do the arithmetic, whichever is longer."""
        flops = 2 * point.m * point.n * point.k
        return max(weight_bytes / self.read_bytes_a_second, flops / self.gemm_flops) * 1e6


@dataclass
class Run:
    machine: Machine
    dtype: str
    series: list[Series] = field(default_factory=list)

    def readings(self, name: str, format: str | None = None) -> dict[Point, Reading]:
        for series in self.series:
            if series.name == name and format in (None, series.format):
                return series.readings()
        return {}

    def save(self, path: Path) -> None:
        """A run that is killed leaves a whole file."""
        unfinished = path.with_name(f"{path.name}.part")
        unfinished.write_text(json.dumps(asdict(self)) + "\n")
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            stored = json.loads(path.read_text())
            run = cls(Machine(**stored["machine"]), stored["dtype"])
            for series in stored["series"]:
                for result in series["results"]:
                    result["point"] = Point(*result["point"])
                    result["reading"] = result["reading"] and Reading(**result["reading"])
                series["results"] = [Result(**result) for result in series["results"]]
                run.series.append(Series(**series))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a file that compare.py wrote: {error!r}") from error
        return run
