"""What docs/performance.md reports. Run `python -m benchmarks --help`, as root."""
