"""The benchmarks: `python -m analysis.bench --help`. docs/performance.md has the method."""
