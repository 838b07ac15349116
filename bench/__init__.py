"""The benchmark. Start it with `python bench/run.py`."""
