"""Starts the workers, collects their results, and outlives those that crash or hang."""

import math
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from .contenders import Contender
from .results import DENSE, OURS, Point, Result, Run, Series
from .worker import Setting, State, work

_MOST_STARTS = 3
_POLL_SECONDS = 0.05
_PROGRESS_SECONDS = 2


@dataclass(frozen=True)
class Limits:
    workers: int
    deadline: float = math.inf  # by time.monotonic
    compile_seconds: float = 300
    turn_seconds: float = 30
    start_method: str = "spawn"  # A process that has used the GPU cannot be forked.


class Job:
    """A contender, the points that it has left, and its process."""

    def __init__(self, contender: Contender, points: Sequence[Point], limits: Limits) -> None:
        self.contender, self.points, self.limits = contender, points, limits
        self.starts = 0
        self.series = Series(contender.name, contender.format, None, contender.setup)
        try:
            self.series.version = metadata.version(contender.distribution)
        except metadata.PackageNotFoundError:
            if contender.name not in (DENSE, OURS):
                self.fail(self.left, f"{contender.distribution} is not installed")

    @property
    def left(self) -> Sequence[Point]:
        return self.points[len(self.series.results) :]

    def fail(self, points: Sequence[Point], reason: str) -> None:
        self.series.results += [Result(point, failure=reason) for point in points]

    def start(self, setting: Setting, lock: Path) -> None:
        context: Any = multiprocessing.get_context(self.limits.start_method)
        self.pipe, theirs = context.Pipe(duplex=False)
        arguments = self.contender, self.left, setting, lock, theirs
        self.process = context.Process(target=work, args=arguments)
        self.process.start()
        theirs.close()
        self.starts += 1
        self.enter(State.PREPARING)

    def enter(self, state: State) -> None:
        self.patience = {
            State.PREPARING: self.limits.compile_seconds,
            State.WAITING: math.inf,
            State.ON_GPU: self.limits.turn_seconds,
        }[state]
        self.since = time.monotonic()

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # It has no group until it has started.
        self.pipe.close()

    def receive(self) -> str | None:
        """Takes in what the worker has sent. Returns the reason, if it can send no more."""
        # Asked first, so that all that it sent is read. Its children may keep the pipe open.
        exit_code = self.process.exitcode
        with suppress(EOFError):
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, str):
                    return message
                if isinstance(message, State):
                    self.enter(message)
                else:
                    self.series.results.append(message)
        if exit_code is not None:
            return f"crashed with exit code {exit_code}"
        if time.monotonic() - self.since > self.patience:
            return f"hung for over {self.patience:g} s"
        return None

    def has_ended(self) -> bool:
        reason = self.receive()
        if self.left and reason is None:
            return False
        self.stop()
        if reason:
            self.fail(self.left[:1], reason)
            if self.starts == _MOST_STARTS:
                self.fail(self.left, f"not run, after its worker was lost {_MOST_STARTS} times")
        return True


def compare(
    run: Run,
    contenders: Sequence[Contender],
    points: Sequence[Point],
    setting: Setting,
    limits: Limits,
    on_progress: Callable[[], None],
) -> None:
    """Adds a series for each contender to the run, with a result for every point."""
    jobs = [Job(contender, points, limits) for contender in contenders]
    run.series += [job.series for job in jobs]
    running: list[Job] = []
    reported = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            while any(job.left for job in jobs) and time.monotonic() < limits.deadline:
                for job in jobs:
                    if job.left and job not in running and len(running) < limits.workers:
                        job.start(setting, Path(folder) / "gpu.lock")
                        running.append(job)
                time.sleep(_POLL_SECONDS)
                running = [job for job in running if not job.has_ended()]
                if time.monotonic() - reported > _PROGRESS_SECONDS:
                    on_progress()
                    reported = time.monotonic()
        finally:
            for job in running:
                job.stop()
    for job in jobs:
        job.fail(job.left, "not reached within the time limit")
    on_progress()
