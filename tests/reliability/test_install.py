"""A wheel and a git URL, each installed in a new environment outside the checkout."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.support.process import ROOT


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_committed_tree_installs_and_runs(source, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python = tmp_path / "env/bin/python"
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", requirement, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"ops", "autotune"}
        assert {"ops/py.typed", "autotune/py.typed"} <= set(names)
    run(python, "-m", "pip", "install", requirement, cwd=tmp_path)

    run(python, "-c", re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], cwd=tmp_path)
    run(
        python,
        "-c",
        "import importlib.util, ops._kernels; assert not importlib.util.find_spec('triton_kernels')",
        cwd=tmp_path,
    )
    (tmp_path / "calls.jsonl").write_text(
        '{"op": "segment_expand", "dtype": "float32", "rows": 900, "segments": 9, "features": 1}'
    )
    run(tmp_path / "env/bin/fanout-autotune", "warm", "calls.jsonl", "--device", "cpu", cwd=tmp_path)
    assert "segment_broadcast" in run(tmp_path / "env/bin/fanout-autotune", "show", "--json", cwd=tmp_path)
    presets = "import ops._kernels; print(*sorted(path.stem for path in ops._kernels.PRESETS.iterdir()))"
    assert run(python, "-c", presets, cwd=tmp_path).split() == ["gnn", "kv-cache", "moe", "pooling"]


def test_an_install_leaves_the_triton_that_torch_brought():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [requirement for requirement in requirements if "triton" in requirement] == []
