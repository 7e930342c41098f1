"""The examples in the manual and in docstrings run as written."""

import doctest
import importlib
import re
import shlex
import subprocess
import sys

import pytest

import steelyard as sy
from steelyard.design.functions import FUNCTIONS
from steelyard.models.statistics.statistic import AGGREGATES
from tests.support import FLIGHTS, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path):
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples" / FLIGHTS.name).write_bytes(FLIGHTS.read_bytes())
    commands = [line.removeprefix("python3 run.py ") for block in blocks(page, "sh") for line in block.splitlines()]
    runs = [["-m", *shlex.split(line)] for line in commands if line.startswith("steelyard")]
    printed = ""
    for arguments in [*runs, ["-c", "\n".join(blocks(page, "python"))]]:
        result = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        printed += result.stdout
    if page.name == "README.md":
        assert set(blocks(page, "text")[0].splitlines()) - set(printed.splitlines()) == {"..."}
    for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", [name for name in sy.__all__ if ">>>" in (getattr(sy, name).__doc__ or "")])
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(getattr(sy, name).__module__))
    assert result.attempted and not result.failed


def test_every_function_is_listed():
    assert set(FUNCTIONS) <= set(re.findall(r"\w+", (ROOT / "docs" / "formulas.md").read_text(encoding="utf-8")))
    assert set(AGGREGATES) <= set(re.findall(r"`(\w+)\(", (ROOT / "docs" / "estimate.md").read_text(encoding="utf-8")))
