"""Each benchmark is a module to run with `python -m`. docs/benchmarks.md has their figures."""
