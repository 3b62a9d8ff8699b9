"""What watches a run: evaluation, logs, progress and video."""
