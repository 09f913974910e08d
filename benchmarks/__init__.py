"""Benchmark the provider against its alternatives. ``docs/performance.md`` describes the method."""
