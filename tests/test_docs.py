"""The examples in the README, the docs and the docstrings run."""

import doctest
import importlib
import pkgutil
import re

import pytest

import updaters
from programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Blocks marked `python` run, in one namespace for each page. Those marked `py` are excerpts."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


# test_frameworks.py runs that page, whose examples need other libraries.
RUNNABLE = [page for page in PAGES if examples(page) and page.name != "moving-over.md"]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    assert namespace["updater"].num_updates > 0


def test_docstring_examples_run():
    modules = [importlib.import_module(f"updaters.{each.name}") for each in pkgutil.iter_modules(updaters.__path__)]
    failed, attempted = map(sum, zip(*map(doctest.testmod, modules), strict=True))
    assert (failed, attempted > 0) == (0, True)


def sections(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_and_every_module_and_public_name_is_documented():
    for page in PAGES:
        for name, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists() and (not section or section in sections(target)), f"{page.name}: {name}#{section}"
    reference, architecture = ((ROOT / "docs" / name).read_text() for name in ("reference.md", "architecture.md"))
    assert [name for name in updaters.__all__ if not re.search(rf"`{name}\b", reference)] == []
    parts = [each.name + ("/" if each.ispkg else ".py") for each in pkgutil.iter_modules(updaters.__path__)]
    assert [part for part in parts if f"`{part}`" not in architecture] == []
