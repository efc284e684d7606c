"""The formats. Each fills a catalog, and nothing downstream asks which one it was."""

import importlib

from ..catalog import Catalog
from ..core.errors import CheckpointError
from ..storage.store import Store
from .one_save import check_disjoint
from .paths import resolve

# Each of these modules has `open_catalog(store, location)`.
_MODULES = {
    "tf": "v2",
    "tf-v1": "v1",
    "tf-graph": "graph",
    "safetensors": "safetensors",
    "dcp": "dcp",
}


def open_catalog(store: Store, path: str) -> Catalog:
    location = resolve(path, store)
    module = importlib.import_module(f".{_MODULES[location.format]}", __name__)
    try:
        catalog: Catalog = module.open_catalog(store, location)
    except CheckpointError as error:
        raise error.at(location.path + ".index" * (location.format == "tf")) from None
    catalog.store = store
    if location.is_loose:
        check_disjoint(catalog)
    return catalog
