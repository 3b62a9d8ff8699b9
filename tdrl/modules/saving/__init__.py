"""A policy as data: its saved form, and the graphs that stand for networks of the user's own."""
