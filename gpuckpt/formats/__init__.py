"""The formats. Each fills a catalog, and nothing downstream asks which one it was."""

from ..catalog import Catalog
from ..errors import CheckpointError
from ..files import open_files
from .graph import open_graph
from .paths import resolve
from .v1 import V1Catalog
from .v2 import V2Catalog


def open_catalog(path: str) -> Catalog:
    location = resolve(path)
    try:
        if location.format == "tf-v1":
            return V1Catalog(location.path, open_files(location.files))
        if location.format == "tf-graph":
            return open_graph(location.path)
        return V2Catalog(location.path)
    except CheckpointError as error:
        raise error.at(location.path + ".index" * (location.format == "tf")) from None
