"""Every example in the manual and in the public docstrings runs, and every link leads somewhere."""

import doctest
import importlib
import re
import runpy
import sys
import types

import pytest
import torch

import ops
from tests.distributed.ranks import torchrun
from tests.support.optional import needs
from tests.support.process import ROOT, python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


ON_RANKS = [page for page in PAGES if code_of(page).startswith("# torchrun")]
IN_ONE_PROCESS = [page for page in PAGES if code_of(page) and page not in ON_RANKS]


@pytest.mark.parametrize("page", ON_RANKS, ids=lambda page: page.name)
def test_the_code_of_a_page_runs_on_two_ranks(page, tmp_path):
    (tmp_path / "script.py").write_text(code_of(page))
    torchrun(2, tmp_path / "script.py")


@pytest.mark.parametrize("page", IN_ONE_PROCESS, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    torch.compiler.reset()
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))  # Dynamo 2.11 imports it by name.
    exec(compile(code_of(page), page.name, "exec"), vars(module))


@every_page
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)$", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


ADAPTERS = {
    "ops.adapters.peft": "peft",
    "ops.adapters.pyg": "torch_geometric",
    "ops.adapters.transformers": "transformers",
}


@pytest.mark.parametrize("module", ADAPTERS)
def test_the_adapters_names_are_in_the_api_page_and_have_examples(module):
    needs(ADAPTERS[module])
    adapter = importlib.import_module(module)
    page = (ROOT / "docs/api.md").read_text()
    for name in adapter.__all__:
        assert name in page
        assert_examples_run(getattr(adapter, name), name)


@pytest.mark.parametrize("name", ops.__all__)
def test_docstring_examples(name):
    assert_examples_run(getattr(ops, name), name)


@pytest.mark.parametrize("name", ops.compat.__all__)
def test_the_examples_of_compat(name):
    if name == "install":  # It lasts for the process.
        python("-c", f"import ops, {__name__} as tests; tests.assert_examples_run(ops.compat.install, 'install')")
    else:
        assert_examples_run(getattr(ops.compat, name), name)


def assert_examples_run(public, name):
    examples = doctest.DocTestFinder().find(public, name, extraglobs={"ops": ops, "torch": torch})
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    with ops.use_backend("portable"):  # The kernels have their own tests, and would each be compiled.
        for example in examples:
            runner.run(example)
    assert runner.failures == 0
    assert runner.tries > 0


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in ops.__all__ if not re.search(rf"\b{name}\b", page)] == []


def test_the_api_page_has_the_signatures_of_the_code():
    for library in ADAPTERS.values():
        needs(library)
    script = runpy.run_path(ROOT / "docs/signatures.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `python docs/signatures.py`"
