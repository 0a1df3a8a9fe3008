"""fpx compile --script: finds the kernels of any program that compiles with our backend."""

import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._base.optional import in_one_line
from .._compile.ahead import Survey
from .._native import core


def survey_script(script: Path, target: core.Target) -> Survey:
    if not script.is_file():
        raise ValueError(f"{script} is not a file")
    survey, before = Survey(target), (sys.argv, sys.path)
    sys.argv, sys.path = [str(script)], [str(script.resolve().parent), *sys.path]
    try:
        with tracing(survey, f"{script} failed"):
            _run(script)
    finally:
        sys.argv, sys.path = before
    if not survey.sources:
        raise ValueError(f'{script} called no quantized layer under torch.compile(backend="fpx")')
    return survey


def _run(script: Path) -> None:
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"it exited with {stop.code!r}") from None
    except Exception:
        traceback.print_exc()  # The user's own code has to be found in it.
        raise


@contextmanager
def tracing(survey: Survey, failure: str) -> Iterator[None]:
    with in_one_line(failure), survey.listening():
        try:
            yield
        except Exception as error:
            # Dynamo wraps the backend's refusal in advice on debugging Dynamo.
            raise getattr(error, "inner_exception", error) from None
