"""Moving episodes between buffers and other programs' files: NPZ, HDF5, CSV and Minari."""

from tdrl.datasets.logs import export_log, import_log

__all__ = ["export_log", "import_log"]
