"""A run in several processes: ranks that learn, and workers that collect."""
