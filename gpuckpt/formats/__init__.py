"""The formats. Each fills a catalog, and nothing downstream asks which one it was."""

import importlib
from collections.abc import Mapping
from typing import Any

from ..catalog import Catalog
from ..core.errors import CheckpointError
from ..storage.connect import store_of
from ..storage.store import Store
from . import foreign
from .names import Location, usual_names
from .one_save import check_disjoint
from .paths import resolve

# Each of these modules has `open_catalog(store, location)`.
_MODULES = {
    "tf": "tensorflow.v2",
    "tf-v1": "tensorflow.v1",
    "tf-graph": "tensorflow.graph",
    "safetensors": "safetensors.reader",
    "dcp": "pytorch.dcp",
    "torch": "pytorch.saved",
    "zero": "pytorch.zero",
}


def open_catalog(path: str, storage_options: Mapping[str, Any] | None = None) -> Catalog:
    store, path = store_of(path, storage_options, usual_names())
    return open_location(store, resolve(path, store))


def open_location(store: Store, location: Location) -> Catalog:
    module = importlib.import_module(f".{_MODULES[location.format]}", __name__)
    try:
        catalog: Catalog = module.open_catalog(store, location)
    except CheckpointError as error:
        if location.files == (location.path,):
            foreign.check_file(store, location.path)
        raise error.at(location.path + ".index" * (location.format == "tf")) from None
    catalog.store = store
    if location.is_loose:
        check_disjoint(catalog)
    return catalog
