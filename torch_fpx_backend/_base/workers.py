"""Compiles many kernels at once, in processes: hipRTC runs threads one after the other."""

import logging
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector
from typing import IO, NoReturn, cast

from tqdm import tqdm

from .._native import core
from .staging import scratch_folder

_log = logging.getLogger("torch_fpx_backend.kernels")

_MOST_WORKERS = 16  # each takes about 200 MB
_QUIET_SECONDS = 3.0
_REDRAW_SECONDS = 1.0
# The compilers' own caches would only repeat ours, and NVRTC starts the GPU's driver for its own.
_WORKER_SETTINGS = {"AMD_COMGR_CACHE": "0", "CUDA_CACHE_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}

Sources = list[core.KernelSource]


def compile_ahead(sources: Sequence[core.KernelSource], seconds: float = math.inf) -> None:
    """Brings these kernels into the cache, or into memory if that cannot be written.

    A kernel that cannot be compiled here is left for its first use, which reports why. So are those
    that are not done in that many seconds.
    """
    deadline = time.perf_counter() + seconds
    unique = {(source.target.name, source.text): source for source in sources}
    try:
        missing = [source for source in unique.values() if not core.is_cached(source)]
    except (RuntimeError, ValueError) as error:
        _log.info("no kernel is compiled ahead: %s", error)
        return
    if missing and seconds > 0:
        with _progress_bar(len(missing)) as bar, closing(compile_in_workers(missing)) as batches:
            for finished in batches:
                bar.update(len(finished))
                if time.perf_counter() > deadline:
                    break


def compile_in_workers(missing: Sources) -> Generator[Sources, None, None]:
    """Yields, at least once a second, those that it has since compiled or failed on."""
    count = min(_worker_limit(), len(missing))
    if count == 0:
        return
    _log.info("compiling %d kernels in %d workers", len(missing), count)
    start = time.perf_counter()
    pool = _Pool(_own_share_first(missing), count)
    try:
        # A worker that is killed leaves the compiler's temporary files behind.
        with scratch_folder(Path(tempfile.gettempdir())) as scratch, closing(pool):
            yield from pool.run(scratch)
    except OSError as error:
        _log.warning("kernels are compiled one at a time, as a worker cannot start: %s", error)
    finally:
        core.add_activity("compiled", pool.compiled, time.perf_counter() - start)


def _progress_bar(total: int) -> "tqdm[NoReturn]":
    return tqdm(
        desc="fpx: compiling kernels",
        total=total,
        unit="kernel",
        delay=_QUIET_SECONDS,
        miniters=0,
        smoothing=0,
        # In a file each drawing stays.
        mininterval=_REDRAW_SECONDS if sys.stderr and sys.stderr.isatty() else _QUIET_SECONDS,
        # The log then has a line for each kernel.
        disable=sys.stderr is None or _log.isEnabledFor(logging.INFO),
    )


def _worker_limit() -> int:
    setting = os.environ.get("FPX_COMPILE_WORKERS", "")
    if not setting:
        return max(1, min(_MOST_WORKERS, _usable_cpus() // _local_rank()[1]))
    if not setting.isdecimal():
        raise ValueError(f"FPX_COMPILE_WORKERS is a number of processes, not {setting!r}")
    _log.info("FPX_COMPILE_WORKERS=%s limits the compile workers", setting)
    return int(setting)


def _usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container's quota, which is "max" if there is none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus


def _local_rank() -> tuple[int, int]:
    """This process's place among those that torchrun started on the machine, and their number."""
    rank, ranks = os.environ.get("LOCAL_RANK", ""), os.environ.get("LOCAL_WORLD_SIZE", "")
    is_rank = rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks)
    return (int(rank), int(ranks)) if is_rank else (0, 1)


def _own_share_first(sources: Sources) -> deque[core.KernelSource]:
    """Ranks want the same kernels. Each starts elsewhere, and finds the rest in the cache."""
    rank, ranks = _local_rank()
    queue = deque(sources)
    queue.rotate(-(rank * len(sources) // ranks))
    return queue


class _Worker:
    def __init__(self, vendors: set[core.Vendor], scratch: Path) -> None:
        # In an application that embeds Python, this would start the application.
        if not Path(sys.executable or "").name.startswith("python"):
            raise OSError(f"{sys.executable!r} is not Python")
        environment = os.environ | _WORKER_SETTINGS | {"TMPDIR": str(scratch)}
        libraries = [core.compiler_path(vendor) for vendor in vendors]
        if core.Vendor.amd in vendors:
            environment["FPX_HIPRTC"] = core.compiler_path(core.Vendor.amd)
            libraries.insert(0, core.describe_comgr()[0])
        script = Path(__file__).with_name("worker_main.py")
        folders = [Path(library).parent for library in libraries]
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", script, core.__file__, *folders],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self.answers = cast(IO[bytes], self._process.stdout)

    def send(self, source: core.KernelSource) -> None:
        with suppress(BrokenPipeError):  # `receive` then finds that it has died
            pickle.dump((source.target.name, source.name, source.text), self._requests)
            self._requests.flush()

    def receive(self) -> tuple[str, bytes, float] | None:
        """Raises EOFError if the worker has died."""
        try:
            return cast("tuple[str, bytes, float] | None", pickle.load(self.answers))
        except pickle.UnpicklingError:
            raise EOFError from None

    def stop(self) -> int:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._requests.close()
        self.answers.close()
        return self._process.wait()


class _Pool:
    def __init__(self, queue: deque[core.KernelSource], size: int) -> None:
        self.compiled = 0
        self._queue = queue
        self._size = size
        self._vendors = {source.target.vendor for source in queue}
        self._idle: list[_Worker] = []
        self._busy = DefaultSelector()

    def run(self, scratch: Path) -> Iterator[Sources]:
        while self._queue or self._busy.get_map():
            if self._queue and len(self._busy.get_map()) < self._size:
                source = self._queue.popleft()
                if core.is_cached(source):  # by another process, meanwhile
                    yield [source]
                else:
                    self._hand_out(source, scratch)
                continue
            ready = self._busy.select(_REDRAW_SECONDS)
            for key, _ in ready:
                self._collect(*key.data)
            yield [key.data[1] for key, _ in ready]

    def close(self) -> None:
        for worker in [*self._idle, *(key.data[0] for key in self._busy.get_map().values())]:
            worker.stop()
        self._busy.close()

    def _hand_out(self, source: core.KernelSource, scratch: Path) -> None:
        worker = self._idle.pop() if self._idle else _Worker(self._vendors, scratch)
        self._busy.register(worker.answers, EVENT_READ, (worker, source))
        worker.send(source)

    def _collect(self, worker: _Worker, source: core.KernelSource) -> None:
        self._busy.unregister(worker.answers)
        self._idle.append(worker)
        try:
            answer = worker.receive()
        except EOFError:
            status = self._idle.pop().stop()
            _log.warning("a worker ended with status %d while it compiled %s", status, source)
            return
        if answer is None:
            _log.info("a worker could not compile %s", source)
        elif answer[0] == core.recipe(source.target):
            core.keep(source, *answer)
            self.compiled += 1
        elif self._queue:
            _log.warning("kernels are compiled one at a time, as workers have another compiler")
            self._queue.clear()
