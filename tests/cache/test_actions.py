"""`fpx cache list`, `show`, `stats`, `prune` and `clear`."""

import io
import json
import os
import sys
import time

import pytest
from support.cache_entries import GPU, NOTE, note, read_entry, store, tiny

from torch_fpx_backend._native import core

HOSTILE = "\x1b]0;title\x07\x1b[2J\r\nfake row\x9b\u202e"


def age(file, days):
    os.utime(file, (0, time.time() - days * 86400))
    return file


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (("--target", "gfx90a"), [1, 2]),
        (("--target", "gfx90a:xnack-"), [1]),
        (("--format", "FP6"), [0, 1]),
        (("--shape", "64,256"), [2]),
        (("--shape", "7,32,256"), [0]),
        (("--target", "gfx90a", "--format", "nvfp4"), [2]),
        (("--dtype", "float16"), []),
    ],
)
def test_list_filters(fpx, filters, expected):
    files = [
        store(tiny(dtype="bfloat16")),
        store(tiny(target="gfx90a:sramecc+:xnack-", depth=512)),
        store(tiny(target="gfx90a", format="nvfp4", rows=64, dtype="bfloat16")),
    ]
    listed = json.loads(fpx("cache", "list", "--json", *filters)[1])
    assert {kernel["key"] for kernel in listed} == {files[index].stem for index in expected}


def test_a_shape_selects_its_epilogue_which_has_no_k(fpx):
    problem = core.Problem("fp6_e3m2", "float16", 256, [(32, True)], has_residual=True)
    key = store(core.emit_epilogue(problem, 0, core.Target("gfx1100"))).stem
    assert key in fpx("cache", "list", "--shape", "32,256")[1]
    assert key not in fpx("cache", "list", "--shape", "64,256")[1]


def test_list_has_a_column_for_a_property_that_it_does_not_know(fpx):
    key = store(tiny()).stem
    entry = read_entry(key)
    entry.properties = [*entry.properties, ("flavour", "mint")]
    core.write_entry(key, entry)
    header, row = map(str.split, fpx("cache", "list")[1].splitlines())
    assert row[header.index("FLAVOUR")] == "mint"


def test_show_and_stats_give_the_notes(fpx, cache):
    kernel, other = store(tiny(1)), store(tiny(2, target="gfx942"))
    note("1" * 16, "passed", tiny(1)), note("2" * 16, "tiled", tiny(1))
    note("3" * 16, "failed: 3 outputs are wrong", tiny(2, target="gfx942"))
    shown = dict(
        line.split(maxsplit=1) for line in fpx("cache", "show", kernel.stem)[1].split("\n")[:-1]
    )
    assert (shown["check"], shown["timing"]) == (f"on {GPU}: passed", f"on {GPU}: tiled won")
    assert shown["compile_seconds"] == "0.50"
    assert f"{other.stem} on {GPU}: failed: 3 outputs" in fpx("cache", "verify")[1]
    assert json.loads(fpx("cache", "stats", "--json")[1]) == {
        "directory": str(cache),
        "writable": True,
        "bytes": sum(file.stat().st_size for file in cache.iterdir()),
        "limit_bytes": 10**9,
        "kernels": 2,
        "targets": {"gfx1100": 1, "gfx942": 1},
        **dict.fromkeys(("passed_checks", "failed_checks", "timings"), 1),
        **dict.fromkeys(("damaged", "unreadable", "other_release", "temporary"), 0),
    }


@pytest.mark.parametrize("value", [HOSTILE, b"\xff\xfe", "9" * 40, ""])
def test_text_from_an_entry_stays_text(fpx, value):
    source = tiny()
    source.text += HOSTILE
    key = store(source, recipe=HOSTILE).stem
    note(NOTE, f"failed: {HOSTILE}", source)
    sound = read_entry(key).properties
    for changed in [name for name, _ in sound] + ["key", HOSTILE]:
        entry = read_entry(key)
        entry.properties = [*{**dict(sound), changed: value}.items()]
        core.write_entry(key, entry)
        status, table, _ = fpx("cache", "list")
        assert (status, table.count("\n"), table.split("\n")[1][:16]) == (0, 2, key)
        for action in (["show", key], ["show", key, "--source"], ["stats"], ["verify"]):
            status, output, _ = fpx("cache", *action)
            assert status == 0
            assert (table + output).replace("\n", "").isprintable()
    assert core.read_note(NOTE).isprintable()


def test_prune_by_age(fpx, cache):
    old, recent = age(store(tiny(1)), 31), age(store(tiny(2)), 29)
    its_note = note(NOTE, "passed", tiny(1))
    status, output, _ = fpx("cache", "prune", "--older-than", "30d", "--dry-run")
    assert status == 0
    assert {line.split()[0] for line in output.splitlines()} == {old.name, its_note.name, "Would"}
    assert set(cache.iterdir()) == {old, recent, its_note}
    assert fpx("cache", "prune", "--older-than", "720h")[1].startswith("Removed 2 files")
    assert [*cache.iterdir()] == [recent]


def test_prune_by_size(fpx, cache):
    files = [age(store(tiny(days), bytes(100_000)), days) for days in (2, 4, 1, 3)]
    fpx("cache", "prune", "--max-size", "250k")
    assert set(cache.iterdir()) == {files[0], files[2]}


def test_prune_by_compiler(fpx, cache, monkeypatch):
    store(tiny(1), recipe="libhiprtc 1 0123; -O3")
    monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", "-O1")
    current = {store(tiny(2)), note(NOTE, "passed", tiny(2))}
    monkeypatch.delenv("HIPRTC_COMPILE_OPTIONS_APPEND")
    fpx("cache", "prune", "--stale")
    assert set(cache.iterdir()) == current


def test_with_no_compiler_nothing_is_stale(fpx, warnings, monkeypatch):
    def refuse(vendor):
        raise core.LibraryNotFound

    files = [store(tiny(number), recipe="another;") for number in range(2)]
    monkeypatch.setattr(core, "compiler_identity", refuse)
    assert fpx("cache", "prune", "--stale")[0] == 0
    assert all(file.exists() for file in files)
    assert len(warnings()) == 1


def test_prune_failed_checks(fpx, cache):
    kept = {store(tiny()), note("1" * 16, "passed", tiny()), note("2" * 16, "tiled", tiny())}
    note("3" * 16, "failed: all is NaN", tiny())
    fpx("cache", "prune", "--failed-checks")
    assert set(cache.iterdir()) == kept


@pytest.mark.parametrize(
    "action", [("clear", "--yes"), ("prune", "--max-size", "0", "--older-than", "0s", "--stale")]
)
def test_only_our_own_files_are_removed(fpx, cache, tmp_path, action):
    store(tiny()), note(NOTE, "passed", tiny())
    (cache / f"{NOTE}.fpxk").mkdir()
    (cache / "folder").mkdir()
    names = ["notes.fpxk", "a.tmp", f"{NOTE}.fpxk.backup", f"{NOTE}.fpxa", f"{NOTE}0.fpxk", NOTE]
    names += [f"{NOTE}.fpxk.tmp", f"{NOTE}.fpxk/{NOTE}.fpxk", f"folder/{NOTE}.fpxk", "../outside"]
    for name in names:
        (cache / name).write_text("mine")
        age(cache / name, 100)
    (cache / f"{'c' * 16}.fpxk").symlink_to(tmp_path / "outside")
    assert fpx("cache", *action)[1].startswith("Removed 3 files")
    assert {(cache / name).read_text() for name in names} == {"mine"}
    assert core.cache_files() == []


@pytest.mark.parametrize(
    ("is_terminal", "answer", "status"), [(True, "y\n", 0), (True, "\n", 1), (False, "y\n", 2)]
)
def test_clear_asks_first(fpx, monkeypatch, is_terminal, answer, status):
    file = store(tiny())
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: is_terminal)
    assert fpx("cache", "clear")[0] == status
    assert file.exists() == (status != 0)


@pytest.mark.parametrize("action", ["list", "stats", "verify", "prune", "clear"])
def test_a_cache_that_does_not_exist_is_empty_and_is_not_made(fpx, cache, action):
    assert fpx("cache", action)[::2] == (0, "")
    assert not cache.exists()
