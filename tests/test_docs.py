"""Every example in the manual and in the public docstrings runs, and every link leads somewhere."""

import doctest
import importlib
import os
import re
import runpy
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch

import ops
from tests.distributed.ranks import torchrun
from tests.support.optional import needs
from tests.support.process import ROOT, python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in found]


def scripts_for_ranks(page):
    return [block for block in blocks(page, "python") if block.startswith("# torchrun")]


def code_of(page):
    """A page's other blocks, which continue each other."""
    return "\n".join(block for block in blocks(page, "python") if block not in scripts_for_ranks(page))


def put_models_in(folder, code):
    for name in re.findall(r'^name = "(.+/.+)"', code, re.MULTILINE):
        needs("tests.support.tiny_hub").save(name, folder)


@pytest.mark.parametrize(
    "code",
    [pytest.param(code, id=page.name) for page in PAGES for code in scripts_for_ranks(page)],
)
def test_the_code_of_a_page_runs_on_two_ranks(code, tmp_path):
    put_models_in(tmp_path, code)
    (tmp_path / "script.py").write_text(f"import os\nos.chdir({str(tmp_path)!r})\n{code}")
    torchrun(2, tmp_path / "script.py", HF_HUB_OFFLINE=1)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    put_models_in(tmp_path, code_of(page))
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))  # Dynamo 2.11 imports it by name.
    exec(compile(code_of(page), page.name, "exec"), vars(module))


SERVER = """
import ops, torch

device = "cuda" if torch.cuda.is_available() else "cpu"
data = torch.ones(900, 64, device=device)
assert (ops.segment_reduce(data, "sum", lengths=torch.full([30], 30, device=device)) == 30).all()
"""


def test_the_commands_that_record_warm_and_ship_run(tmp_path):
    (tmp_path / "serve.py").write_text(SERVER)
    commands = "".join(blocks(ROOT / "docs/autotuning.md", "sh"))
    settings = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=os.environ | settings, check=True)
    assert list((tmp_path / "tuned").glob("segment_reduce*.json"))


@every_page
def test_no_python_is_hidden_from_these_tests(page):
    """The one `py` block needs PyG, and test_pyg_every_layer.py compares what it prints."""
    languages = re.findall(r"^ *```(.*)\n", page.read_text(encoding="utf-8"), re.MULTILINE)[::2]
    others = [language for language in languages if language not in {"python", "sh", "dockerfile", "json", "text"}]
    assert others == (["py"] if page.name == "graphs.md" else [])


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
