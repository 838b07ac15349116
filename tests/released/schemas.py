"""The schemas of each release."""

from pathlib import Path

import torch

# Only `torch.compile` called it, and export never did, so no file holds it.
_NEVER_STORED = "fanout::recalled_edges"


def released_schemas(version):
    lines = (Path(__file__).parent / version / "schemas.txt").read_text().splitlines()
    return [torch._C.parse_schema(line) for line in lines if not line.startswith(_NEVER_STORED)]
