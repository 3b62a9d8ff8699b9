"""Logs of steps in other programs' files: NPZ, HDF5 and CSV. These modules need only NumPy."""
