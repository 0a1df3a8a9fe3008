"""benchmarks/compare.py, with contenders that run on the CPU and a clock that is not read."""

import copy
import os
import time
from contextlib import nullcontext
from xml.etree import ElementTree

import compare
import pytest
import torch
from comparison import contenders, measure, pool, summary
from comparison.contenders import Contender, Quantized
from comparison.results import DENSE, OURS, Machine, Point, Reading, Result, Run, Series
from comparison.worker import Setting

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

MACHINE = Machine("a card", "2.11", read_bytes_a_second=1e12, gemm_flops=1e14)
POINTS = [Point(m, 32, 128) for m in (1, 2, 3)]


class FixedTimer:
    def __init__(self, forward):
        pass

    def time(self, x, turn):
        return Reading(1.0, True, 1)


def peer(spoil=lambda out: None, distribution="torch"):
    """A peer that is right, except for what `spoil` does at M=2."""

    def quantize(weight, format, tokens):
        def forward(x):
            out = x @ weight.T
            if len(x) == 2:
                spoil(out)
            return out

        return Quantized(forward, weight)

    return Contender("peer", "int4", distribution, "", quantize)


def failures(*chosen, **limits):
    run = Run(MACHINE, "float16")
    setting = Setting(torch.float16, "cpu", FixedTimer)
    limits = pool.Limits(workers=2, start_method="fork", **limits)
    pool.compare(run, chosen, POINTS, setting, limits, lambda: None)
    for series in run.series:
        assert [result.point for result in series.results] == POINTS
        assert all(bool(result.reading) != bool(result.failure) for result in series.results)
    return [[result.failure for result in series.results] for series in run.series]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda out: out[1, 7].add_(0.5), "the result is wrong"),
        (lambda out: out[0, 0].fill_(torch.nan), "the result is wrong"),
        (lambda out: out.resize_(1, 32), "the result is wrong"),
        (lambda out: 1 / 0, "ZeroDivisionError"),
        (lambda out: os._exit(9), "crashed with exit code 9"),
    ],
)
def test_a_bad_peer_loses_only_that_shape(spoil, reason):
    (before, failure, after), other = failures(peer(spoil), peer())
    assert reason in failure
    assert [before, after, *other] == [None] * 5


def test_a_peer_that_hangs_in_its_turn_gives_up_the_lock():
    calls = []

    def hang_in_the_check(out):
        calls.append(out)
        if len(calls) == 2:
            time.sleep(600)

    found = failures(peer(hang_in_the_check), peer(), turn_seconds=2)
    assert found == [[None, "hung for over 2 s", None], [None] * 3]


def test_diffusers_gguf_layer_gives_the_values_that_it_is_checked_against():
    weight, x = torch.empty(32, 256), torch.randn(2, 256)
    peers = contenders.choose(["q4_k", "q6_k"], ["diffusers-gguf"])[3:]
    runs = [each.quantize(weight, each.format, [2]) for each in peers]
    errors = [measure.checked_error(copy.deepcopy(run.forward)(x), x, run.weight) for run in runs]
    assert [error < 1e-3 for error in errors] == [True, True]


def test_a_missing_peer_is_recorded():
    found = failures(peer(distribution="fpx-absent-peer"), *contenders.choose(["fp6"], []))
    assert found == [["fpx-absent-peer is not installed"] * 3, [None] * 3, [None] * 3]


def test_shapes_past_the_time_limit_are_recorded():
    assert failures(peer(), deadline=0) == [["not reached within the time limit"] * 3]


@pytest.mark.parametrize(
    ("timings", "expected"),
    [
        ([101, 100], (100, True)),
        ([100, 140, 141, 101], (100, True)),
        ([140, 100, 120, 141, 110], (100, False)),
    ],
)
def test_timing_goes_on_until_the_two_shortest_agree(timings, expected):
    left = iter(timings)
    assert measure.settle(left.__next__, []) == expected
    assert not list(left)


def test_a_short_slowdown_cannot_pass_for_the_steady_time(monkeypatch):
    slept, turns = [], []
    monkeypatch.setattr(measure.time, "sleep", slept.append)
    monkeypatch.setattr(measure, "_time_once_each", lambda _: 140 if sum(slept) < 0.04 else 100)

    def turn():
        turns.append(None)
        return nullcontext()

    assert measure.steady_us([print], turn) == (100, True)
    assert len(turns) == 4  # to size the graph, the slow one, and two that agree


@pytest.fixture
def run():
    points = [Point(m, n, 4096) for n in (4096, 6144) for m in (1, 1000)]

    def series(name, format, times):
        readings = (Reading(us, True, 10**7) for us in times)
        return Series(name, format, "1", "", list(map(Result, points, readings)))

    return Run(
        MACHINE,
        "float16",
        [
            series(DENSE, DENSE, [40, 400, 90, 400]),
            series(OURS, "int4", [20, 400, 11.25, 400]),
            series("rival", "int4", [16, 390, 11.25]),
        ],
    )


def test_means_are_over_the_layers_that_have_every_m(run):
    (panel,) = summary.panels(run)
    ours, rival, limit = panel.curves
    assert (ours.speedups, ours.layers) == (pytest.approx({1: 4, 1000: 1}), 2)
    assert (rival.speedups, rival.layers) == (pytest.approx({1: 2.5, 1000: 400 / 390}), 1)
    gemm_us = 2 * 1000 * (4096 * 6144) ** 0.5 * 4096 / 1e8
    assert limit.speedups == pytest.approx({1: 6, 1000: 400 / gemm_us})


def test_only_peers_over_five_percent_faster_are_listed(run):
    assert [*summary.faster_peers(run)] == [("int4", "rival", 1, 4096, 4096, 20, 16, 1.25)]


def test_the_plot_is_drawn_from_json(run, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    run.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == run
    compare.main(["--draw", str(tmp_path / "run.json")])
    words = set(ElementTree.parse(tmp_path / "run.svg").getroot().itertext())
    assert {"int4, decode layers", "fpx", "rival (1 of 2 layers)", "hardware limit"} <= words
    assert "rival" in capsys.readouterr().out


def test_another_file_is_refused(tmp_path):
    (tmp_path / "run.json").write_text("[]")
    with pytest.raises(SystemExit, match=r"not a file that compare\.py wrote"):
        compare.main(["--draw", str(tmp_path / "run.json")])
