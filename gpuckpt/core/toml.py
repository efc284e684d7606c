"""Reads the TOML files that people write, with errors that name the file."""

import os
import tomllib
from typing import Any

from .errors import CheckpointError

_DEEPEST = 16


def read_toml(path: str, what: str) -> dict[str, Any]:
    too_deep = CheckpointError(f"its values are nested too deeply to be {what}", path)
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            document = tomllib.loads(file.read())
    except OSError as error:
        raise CheckpointError(f"cannot read the {what}: {error.strerror}", path) from None
    except UnicodeDecodeError:
        raise CheckpointError(f"a file of {what} must be saved as UTF-8", path) from None
    except RecursionError:
        raise too_deep from None
    except ValueError as error:  # also for an integer of thousands of digits
        hint = "; put patterns in 'single quotes'" if "\\" in str(error) else ""
        raise CheckpointError(f"it is not valid TOML: {error}{hint}", path) from None
    # Dotted keys nest without the parser's recursion, and would overflow whatever prints them.
    level: list[Any] = [document]
    for _ in range(_DEEPEST):
        nests = (each for each in level if isinstance(each, dict | list))
        level = [v for each in nests for v in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise too_deep
    return document
