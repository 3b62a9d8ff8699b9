"""Opening HDF5 files so that only their own bytes are read."""

from pathlib import Path
from typing import Any

from tdrl.errors import StorageError, require_package

_REMEDY = "Only data in the file itself is read. Copy the arrays into one new file."


def import_h5py() -> Any:
    """Return the module, or refuse with how to install it."""
    require_package("h5py", "HDF5")
    import h5py

    return h5py


def dataset_names(path: Path, file: Any) -> list[str]:
    """Return the names of an open file's datasets, and refuse a link to another file."""
    h5py, links = import_h5py(), dict[str, Any]()
    file.visititems_links(links.__setitem__)
    for name, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            raise StorageError(f"In {path}, {name!r} is a link to another file. {_REMEDY}")
    for name, link in list(links.items()):  # a visit does not enter a soft link
        if isinstance(link, h5py.SoftLink) and isinstance(group := file.get(name), h5py.Group):
            group.visit(lambda member, name=name: links.update({f"{name}/{member}": None}))
    return [name for name in links if isinstance(file.get(name), h5py.Dataset)]


def own_dataset(path: Path, file: Any, name: str) -> Any:
    """Return a dataset, and refuse one whose numbers lie elsewhere."""
    dataset = file[name]
    if dataset.is_virtual or dataset.external:
        kind = "a virtual" if dataset.is_virtual else "an external"
        raise StorageError(f"In {path}, {name!r} is {kind} dataset. {_REMEDY}")
    return dataset
