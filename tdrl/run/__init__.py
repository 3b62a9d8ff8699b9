"""A run: its clock, its folder and its checkpoint."""
