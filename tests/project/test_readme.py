"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
from support.aten_graphs import skip_codegen
from support.gguf_files import llama_tensors, write_llama

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))


@pytest.mark.usefixtures("fresh_dynamo")
def test_the_readmes_code_runs(capsys, monkeypatch, tmp_path):
    file = write_llama(tmp_path / "tiny.gguf", llama_tensors())
    monkeypatch.setattr("torch_fpx_backend._load.load.resolve", lambda name: file)
    opening, code = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    names = {}
    with monkeypatch.context() as quick:
        skip_codegen(quick)
        exec(opening, names)
    assert names["logits"].shape == (1, 3, 40)
    exec(code, names)
    assert "Quantized 2 of 2" in capsys.readouterr().out
    assert names["y"].shape == (4, 512)
    assert names["y"].isfinite().all()


@pytest.mark.usefixtures("fresh_dynamo")
def test_the_first_example_prints_what_the_page_says(capsys, monkeypatch, tmp_path):
    skip_codegen(monkeypatch)
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/quantize-and-compile.md").read_text()
    code, printed, *others = re.findall(r"```\w*\n(.*?)```", text, re.DOTALL)
    names = {}
    exec(code, names)
    assert re.sub(r"kernel \(\w+\)", "kernel (avx2)", capsys.readouterr().out) == printed
    (export,) = (code for code in others if "torch.export" in code)
    exec(export, names)
    loaded = torch.export.load("model.pt2").module()
    assert torch.equal(loaded(names["x"]), names["model"](names["x"]))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Each one's file and anchor, if it stays in the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [(page.parent / (file or page.name), anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    for file, anchor in links(page):
        assert file.is_file()
        assert not anchor or anchor in anchors(file), f"{file.name} has no #{anchor}"
    folders = "benchmarks|codegen|csrc|examples|tests|torch_fpx_backend"
    for path in re.findall(rf"\b(?:{folders})/[\w./]*\w", page.read_text()):
        assert (ROOT / path).exists()
    for name in re.findall(r"`(\w+\.py)`", page.read_text()):
        assert any(any((ROOT / folder).rglob(name)) for folder in folders.split("|")), name


def test_the_readme_lists_every_page():
    assert {file for file, _ in links(README)} >= {*PAGES}
