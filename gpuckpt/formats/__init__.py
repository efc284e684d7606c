"""The formats. Each fills a catalog, and nothing downstream asks which one it was."""

from ..catalog import Catalog
from ..errors import CheckpointError
from .paths import resolve
from .v1 import V1Catalog
from .v2 import V2Catalog


def open_catalog(path: str) -> Catalog:
    location = resolve(path)
    if location.format == "tf-v1":
        return V1Catalog(location.path, location.files)
    try:
        return V2Catalog(location.path)
    except CheckpointError as error:
        raise error.at(location.path + ".index") from None
