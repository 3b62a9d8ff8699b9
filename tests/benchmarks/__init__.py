"""Timings and full learning runs. Run each as `python -m tests.benchmarks.NAME`."""
