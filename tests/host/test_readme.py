import re
from pathlib import Path

import pytest

README = Path(__file__).parents[2] / "README.md"


@pytest.mark.usefixtures("fresh_dynamo")
def test_the_readmes_code_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert "Quantized 2 of 2" in capsys.readouterr().out
    assert names["y"].shape == (4, 512)
    assert names["y"].isfinite().all()
