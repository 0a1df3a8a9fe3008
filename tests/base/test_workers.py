import os
import select
import subprocess
import sys
from pathlib import Path

import pytest
from support.cache_entries import store, tiny

from torch_fpx_backend._base import workers
from torch_fpx_backend._base.workers import compile_ahead
from torch_fpx_backend._native import core


@pytest.fixture
def started(cache, monkeypatch):
    """Every worker's process, as it is started."""
    processes = []

    class Recorded(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            processes.append(self)

    monkeypatch.setenv("FPX_COMPILE_WORKERS", "2")
    monkeypatch.setattr(subprocess, "Popen", Recorded)
    yield processes
    assert None not in [process.returncode for process in processes]


def compiled():
    return core.activity().get("compiled", (0, 0))[0]


def test_workers_compile_what_is_missing_at_once_and_without_torch(started, monkeypatch, capsys):
    monkeypatch.setattr(workers, "_QUIET_SECONDS", 1e-9)
    keep, seen = core.keep, []

    def look_at_the_workers(*arguments):
        seen.append([Path(f"/proc/{process.pid}/maps").read_text() for process in started])
        return keep(*arguments)

    store(tiny(0))
    monkeypatch.setattr(core, "keep", look_at_the_workers)
    before = compiled()
    compile_ahead([tiny(0), tiny(1), tiny(1), tiny(1, "gfx942")])
    assert (compiled() - before, len(seen[0])) == (2, 2)
    assert all("libhiprtc" in maps and "libtorch" not in maps for maps in seen[-1])
    assert "2/2" in capsys.readouterr().err
    built = core.build(tiny(1))
    assert built.was_cached
    assert built.entry.binary == core.compile(core.Target("gfx1100"), tiny(1).name, tiny(1).text)


def test_nvrtc_runs_in_workers_too(nvrtc):
    assert not core.is_cached(tiny(target="sm_90"))
    compile_ahead([tiny(target="sm_90")])
    assert core.is_cached(tiny(target="sm_90"))


def test_a_warm_cache_starts_no_worker_and_prints_nothing(started, capsys):
    store(tiny())
    compile_ahead([tiny()])
    assert (started, *capsys.readouterr()) == ([], "", "")


def test_they_fill_a_cache_that_runs_from_memory(started, cache, warnings):
    cache.touch()
    compile_ahead([tiny()])
    assert core.build(tiny()).was_cached
    assert len(warnings()) == 1


def test_a_failure_is_left_for_the_first_use(started, warnings):
    wrong = tiny()
    wrong.text = "#error on purpose"
    compile_ahead([wrong])
    assert warnings() == []
    with pytest.raises(RuntimeError, match="on purpose"):
        core.build(wrong)


def test_a_worker_that_dies_costs_one_kernel(started, monkeypatch, warnings):
    monkeypatch.setenv("FPX_COMPILE_WORKERS", "1")
    send = workers._Worker.send

    def send_and_kill_the_first(worker, source):
        send(worker, source)
        started[0].kill()

    monkeypatch.setattr(workers._Worker, "send", send_and_kill_the_first)
    compile_ahead([tiny(1), tiny(2)])
    assert [core.is_cached(tiny(number)) for number in (1, 2)] == [False, True]
    (warning,) = warnings()
    assert "status -9" in warning


def test_an_interrupt_leaves_no_worker(started, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(workers.DefaultSelector, "select", interrupt)
    with pytest.raises(KeyboardInterrupt):
        compile_ahead([tiny(1), tiny(2)])
    assert [process.returncode for process in started] == [-9, -9]


def test_an_interrupt_leaves_none_of_the_compilers_files(started, monkeypatch, tmp_path):
    def interrupt_once_there_are_some(*arguments):
        while not any("comgr" in folder for folder, _, _ in os.walk(temporary)):
            assert not select.select([started[0].stdout], [], [], 0.01)[0]
        raise KeyboardInterrupt

    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr(workers.DefaultSelector, "select", interrupt_once_there_are_some)
    os.mkfifo(tmp_path / "endless.h")
    endless = tiny()
    endless.text = f'#include "{tmp_path}/endless.h"'
    with pytest.raises(KeyboardInterrupt):
        compile_ahead([endless])
    assert [*temporary.iterdir()] == []


def test_a_compile_that_outlasts_its_time_is_stopped(started, tmp_path):
    os.mkfifo(tmp_path / "endless.h")
    endless = tiny()
    endless.text = f'#include "{tmp_path}/endless.h"'
    compile_ahead([endless], seconds=0)
    assert started == []
    compile_ahead([endless], seconds=0.01)
    assert len(started) == 1
    assert not core.is_cached(endless)


@pytest.mark.parametrize("executable", [None, "/opt/blender", "/missing/python3"])
def test_with_no_python_to_start_it_says_so(started, monkeypatch, warnings, executable):
    monkeypatch.setattr(sys, "executable", executable)
    compile_ahead([tiny()])
    (warning,) = warnings()
    assert "one at a time" in warning


def test_a_rank_starts_at_its_own_share_and_takes_the_rest_from_the_cache(started, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("FPX_COMPILE_WORKERS", "1")
    batches = workers.compile_in_workers([tiny(1), tiny(2)])
    assert [source.text for source in next(filter(None, batches))] == [tiny(2).text]
    store(tiny(1), b"from rank 0")
    assert len([*batches]) == 1
    assert core.build(tiny(1)).entry.binary == b"from rank 0"


def test_the_number_of_workers(started, monkeypatch):
    monkeypatch.setenv("FPX_COMPILE_WORKERS", "0")
    compile_ahead([tiny()])
    assert started == []
    monkeypatch.setenv("FPX_COMPILE_WORKERS", "-1")
    with pytest.raises(ValueError, match="FPX_COMPILE_WORKERS"):
        compile_ahead([tiny()])
