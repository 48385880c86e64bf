"""SGLang is not run. Each name in its tables is looked up in the source of its wheel."""

import ast
import functools
import os
import re
import zipfile
from pathlib import Path

import pytest

from initwatch._engines.sglang import ENGINE
from tests.jobs import ROOT

pytestmark = pytest.mark.engines
FOLDER = Path(os.environ.get("SGLANG_WHEEL_DIR", ROOT / ".venv/sglang"))
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


@functools.cache
def wheel():
    path = next(FOLDER.glob("sglang-*.whl"), None)
    return zipfile.Path(path) if path else pytest.skip("SGLang's wheel is missing: run `make test-engines`")


def functions(file, function):
    paths = [name for name in wheel().root.namelist() if re.search(f"^sglang/srt/(.*/)?(?:{file})$", name)]
    nodes = [node for path in paths for node in ast.walk(ast.parse((wheel() / path).read_bytes()))]
    return [node for node in nodes if isinstance(node, FUNCTIONS) and re.fullmatch(function, node.name)]


@pytest.mark.parametrize("role", ENGINE.roles, ids=lambda role: role.name)
def test_each_role_has_its_function(role):
    assert functions(role.file, role.function)


@pytest.mark.parametrize("wait", ENGINE.waits, ids=lambda wait: wait.function)
def test_each_waiting_function_makes_its_calls(wait):
    nodes = [node for function in functions(wait.file, wait.function) for node in ast.walk(function)]
    called = {ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)}
    assert set(wait.callee.split("|")) <= called


def test_each_logged_step_has_a_line_in_the_source():
    names = (name for name in wheel().root.namelist() if re.fullmatch(r"sglang/srt/.*\.py", name))
    source = b"".join((wheel() / name).read_bytes() for name in names)
    groups = [texts for step in ENGINE.logged_steps for texts in (step.begins, step.ends) if texts]
    assert [
        texts for texts in (*groups, ENGINE.serving) if not any(each.encode() in source for each in texts)
    ] == []


@pytest.mark.parametrize("module", ENGINE.steps)
def test_each_step_is_a_function_of_its_module(module):
    tree = ast.parse((wheel() / f"{module.replace('.', '/')}.py").read_bytes())
    for step in ENGINE.steps[module]:
        node = tree
        for name in step.function.split("."):
            (node,) = [each for each in node.body if getattr(each, "name", None) == name]
        assert isinstance(node, FUNCTIONS)
