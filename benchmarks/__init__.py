"""Times anygpu beside its peers: `python -m benchmarks --help`."""
