"""One contender's process. It compiles while the others do, and takes turns on the GPU."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import torch
from filelock import FileLock
from torch import Tensor

from .contenders import Contender, Forward
from .measure import Rotation, Turn, checked_error, resting
from .results import Point, Reading, Result

# Triton's own are 25 and 100 for each config, during which every other worker would wait.
_AUTOTUNE_MS = {"warmup": 2, "rep": 10}
_REASON_LENGTH = 600
# Inductor then times through Triton, and starts no processes of its own.
ENVIRONMENT = {
    "TORCHINDUCTOR_USE_EXPERIMENTAL_BENCHMARKER": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


class Timer(Protocol):
    def time(self, x: Tensor, turn: Turn) -> Reading: ...


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype
    device: str = "cuda"
    make_timer: Callable[[Forward], Timer] = Rotation


class State(Enum):
    PREPARING = auto()
    WAITING = auto()
    ON_GPU = auto()


def describe(error: BaseException) -> str:
    """A compiler's message can be pages long, with the cause at either end."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    half = _REASON_LENGTH // 2
    return text if len(text) <= _REASON_LENGTH else f"{text[:half]} ... {text[-half:]}"


class Worker:
    """Sends each change of State, a Result for each point in order, and a reason if it dies."""

    def __init__(self, contender: Contender, setting: Setting, lock: Path, pipe: Connection):
        self.contender, self.setting, self.pipe = contender, setting, pipe
        self.lock = FileLock(lock)
        self.on_gpu = setting.device == "cuda"

    @contextmanager
    def turn(self) -> Iterator[None]:
        if self.lock.is_locked:
            yield
            return
        self.pipe.send(State.WAITING)
        try:
            with self.lock.acquire(poll_interval=0.005), resting():
                self.pipe.send(State.ON_GPU)
                yield
                self.finish_work()
        finally:
            self.pipe.send(State.PREPARING)

    def finish_work(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def make_autotuners_take_turns(self) -> None:
        """They would spoil the others' timings, and choose by spoiled ones themselves."""
        if not find_spec("triton"):
            return
        testing: Any = import_module("triton.testing")
        do_bench = testing.do_bench

        @wraps(do_bench)
        def in_turn(fn: Callable[[], object], **options: Any) -> Any:
            fn()  # compiles
            with self.turn():
                return do_bench(fn, **options | _AUTOTUNE_MS)

        testing.do_bench = in_turn

    def random(self, rows: int, depth: int) -> Tensor:
        torch.manual_seed(rows + depth)
        dtype = self.contender.only_dtype or self.setting.dtype
        return torch.randn(rows, depth, device=self.setting.device, dtype=dtype)

    def fail(self, points: Sequence[Point], error: Exception) -> None:
        try:
            self.finish_work()
        except RuntimeError:
            raise error from None  # Only a new process can use the GPU again.
        self.pipe.send(State.PREPARING)  # which restarts its clock
        for point in points:
            self.pipe.send(Result(point, failure=describe(error)))

    def run_layer(self, points: Sequence[Point]) -> None:
        rows, depth = points[0].layer
        try:
            quantized = self.contender.quantize(
                self.random(rows, depth).mul_(depth**-0.5),
                self.contender.format,
                [point.m for point in points],
            )
            with self.turn():
                timer = self.setting.make_timer(quantized.forward)
        except Exception as error:
            self.fail(points, error)
            return
        for point in points:
            try:
                torch.cuda.empty_cache()
                x = self.random(point.m, depth)
                quantized.forward(x)  # compiles
                self.finish_work()
                with self.turn():
                    found = checked_error(quantized.forward(x), x, quantized.weight)
                    torch.cuda.empty_cache()
                self.pipe.send(Result(point, timer.time(x, self.turn), found))
            except Exception as error:
                self.fail([point], error)

    def run(self, points: Sequence[Point]) -> None:
        if self.on_gpu:
            self.make_autotuners_take_turns()
        # The check's GEMM library is loaded now, and not while others wait.
        small = self.random(16, 16).float()
        checked_error(small @ small.T, small, small)
        for _, of_layer in groupby(points, lambda point: point.layer):
            self.run_layer(list(of_layer))
            if self.on_gpu:
                gc.collect()  # Some layers refer to themselves.


def work(
    contender: Contender, points: Sequence[Point], setting: Setting, lock: Path, pipe: Connection
) -> None:
    os.setpgid(0, 0)  # so that its compilers can be stopped with it
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    try:
        Worker(contender, setting, lock, pipe).run(points)
    except Exception as error:
        pipe.send(describe(error))
