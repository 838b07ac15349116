"""Programs that use the library. Each runs as a script; the benchmark and the tests import them."""
