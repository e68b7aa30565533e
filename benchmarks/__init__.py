"""Benchmarks, each beside its peer. Run them with scripts/benchmark."""
