"""`python -m tests.support.driver MODULE ...` runs that module over the stand-in for an H100, without values."""

import runpy
import sys

from . import stand_in

del sys.argv[0]
with stand_in("cuda:90"):
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
