"""The two training loops, which know no algorithm."""
