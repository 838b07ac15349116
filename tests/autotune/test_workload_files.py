"""Workload files as people save and type them."""

import pytest
import torch

from autotune import workload_files
from autotune.workloads import MOST_FILE_BYTES

from .toys import ToyLine

TEXT = '{"op": "toy", "rows": 1000000, "dtype": "float16"}\n{"op": "toy", "rows": 2, "reduce": "max"}\n'


@pytest.fixture
def read(toy, tmp_path):
    def read(content):
        path = tmp_path / "calls.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [line.workload for line in workload_files.read([path], 2**30)]

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.rstrip(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r\n") + "\x1a",
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\n\ufeff"),
        TEXT.replace("\n", ",\n"),
        "\n \t\n" + TEXT.replace("\n", "  \n\n"),
        f"# größe\n{TEXT}// done".encode("cp1252"),
        f"```json\n{TEXT}```",
        TEXT + TEXT,
        TEXT.upper(),
        *(TEXT.replace("float16", name) for name in ("torch.float16", "Float16", " half ", "FP16")),
        *(TEXT.replace("1000000", size) for size in ("1e6", "1E+06", "1000000.0", "0.1e7", '"1e6"', '" 1000000"')),
    ],
)
def test_spellings(read, content):
    assert read(content) == [ToyLine(rows=10**6, dtype=torch.float16), ToyLine(rows=2, reduce="max")]


def test_every_kind_of_field(read):
    line = (
        '{"op": "toy", "rows": 0, "shape": [1e3, -1], "limit": 9007199254740993, "backward": "True", "label": "Int8"}'
    )
    assert read(line) == [ToyLine(rows=0, shape=(1000, -1), limit=2**53 + 1, backward=True, label="int8")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"op": "toy", "rows": 1', "one JSON object.*column 24"),
        ("{'op': 'toy'}", "double quotes"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ('["toy"]', 'object with the key "op"'),
        ('{"rows": 1}', 'object with the key "op"'),
        ('{"op": "boy"}', 'op: expected one of .*toy.*, got "boy"'),
        ('{"op": ["toy"]}', "op: expected one of"),
        ('{"op": "toy"}', "toy needs 'rows'"),
        ('{"op": "toy", "rows": 1, "Rows": 2}', "'rows' is given twice"),
        ('{"op": "toy", "rows": 1, "dtpye": "int8"}', "no key 'dtpye'; did you mean 'dtype'"),
        ('{"op": "toy", "rows": -1}', "rows must not be negative"),
        ('{"op": "toy", "rows": 1.5}', "rows: expected an integer"),
        ('{"op": "toy", "rows": true}', "rows: expected an integer, got true"),
        ('{"op": "toy", "rows": null}', "rows: expected an integer, got null"),
        ('{"op": "toy", "rows": NaN}', "rows: expected an integer, got NaN"),
        ('{"op": "toy", "rows": 60.000}', "rows: .*thousands separator"),
        ('{"op": "toy", "rows": "1,100,000"}', "rows: .*thousands separator"),
        ('{"op": "toy", "rows": 1e400}', "rows: .*64 bits"),
        ('{"op": "toy", "rows": 1e999999999999}', "rows: expected an integer"),
        ('{"op": "toy", "rows": 1e12}', "needs 3,725.3 GiB of memory, and the limit .* is 1 GiB"),
        ('{"op": "toy", "rows": 1, "dtype": "tensor"}', "dtype: expected a dtype"),
        ('{"op": "toy", "rows": 1, "reduce": "median"}', "reduce: expected one of sum, max"),
        ('{"op": "toy", "rows": 1, "shape": 3}', "shape: expected a list"),
        ('{"op": "toy", "rows": 1, "shape": [[3]]}', "shape: expected an integer"),
        ('{"op": "toy", "rows": 1, "backward": 2}', "backward: expected true or false"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(read, line, cause):
    with pytest.raises(workload_files.BadWorkloadError, match=rf"^\S+calls\.jsonl, line 4: .*{cause}"):
        read(f"{TEXT}\r\n{line}\n{TEXT}")


def test_a_key_like_no_other_is_ignored_with_a_warning(read):
    with pytest.warns(UserWarning, match="calls.jsonl:1: ignoring the key 'note'"):
        assert read('{"op": "toy", "rows": 1, "note": {"by": "the encoder"}}') == [ToyLine(rows=1)]


def test_the_first_twenty_faults_are_listed(read):
    with pytest.raises(workload_files.BadWorkloadError, match=r"line 20: .*\nand more$"):
        read("bad\n" * 1000)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n# nothing\n", "holds no calls"),
        (b'[\n  {\n    "op": "toy"', "line 1: expected JSON Lines"),
        (b"PK\3\4\0\0\0", "binary data"),
        pytest.param(b"\n" * (MOST_FILE_BYTES + 1), "limit of 16 MiB", id="large"),
    ],
)
def test_a_bad_file(read, content, cause):
    with pytest.raises(workload_files.BadWorkloadError, match=rf"calls\.jsonl: .*{cause}"):
        read(content)
