"""Runs every example in the docstrings and every Python block in the manual."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest

import kerasops

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = [
    kerasops,
    *filter(inspect.ismodule, (getattr(kerasops, name) for name in kerasops.__all__)),
]
PUBLIC = [
    item
    for package in PACKAGES
    for name in package.__all__
    if not inspect.ismodule(item := getattr(package, name))
]


def spelled(item):
    """The signature as the manual gives it."""
    parameters = [
        str(parameter.replace(annotation=parameter.empty)).replace("'", '"')
        for parameter in inspect.signature(item).parameters.values()
    ]
    return f"{item.__name__}({', '.join(parameters)})"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings}


def test_reference_has_each_public_name_as_it_is_called():
    listed = re.findall(r"^\| \[`(.+?)`\]", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(map(spelled, PUBLIC))


def test_each_public_name_has_an_example():
    assert [item.__name__ for item in PUBLIC if ">>>" not in item.__doc__] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_examples_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    for name in re.findall(r"\./dev example (\w+)", text):
        assert (ROOT / f"examples/{name}.py").exists()
    assert page == PAGES[0] or f"]({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_docstrings():
    scope = {"keras": keras, "np": np, "kerasops": kerasops}
    names = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in ROOT.glob("kerasops/**/*.py")
        if ">>> " in path.read_text()
    ]
    results = [doctest.testmod(importlib.import_module(name), globs=scope) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    """A page's blocks run in order, as one program."""
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    program = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M))
    policy = keras.config.dtype_policy()
    try:
        exec(compile(program, page, "exec"), {"__name__": "manual"})
    finally:
        keras.config.set_dtype_policy(policy)
