"""What the commands share: exit statuses, common arguments, messages and the progress bar."""

import argparse
import contextlib
import re
import sys
from collections.abc import Iterable, Iterator

from ..api import checkpoint
from ..catalog import Catalog
from ..core.dtypes import FLOATS
from ..core.errors import printable
from ..core.text import counted
from ..engine import Progress

OK, FOUND, COULD_NOT_RUN = 0, 1, 2

# A password may hold a slash, but a colon before digits and a slash is a port's.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s:]*:(?![0-9]+/)[^\s?]*@|[^/]*@)")
# A run of question marks is no query: it stands for the numbers of V1's shards.
_QUERY = re.compile(r"(://\S*?)(?<!\?)[?#](?!\?)\S*?(?=['\":,;)]*(?:\s|$))")


def add_path(parser: argparse.ArgumentParser, name: str = "path", suffix: str = "") -> None:
    """Add a checkpoint, and the options for opening it. Those of a second one have a `suffix`."""
    parser.add_argument(name, help="a checkpoint's prefix, file or folder, or a URL of one")
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument(
        f"--axes{suffix}",
        dest=f"{name}_axes",
        action="append",
        metavar="FILE|REGEX=AXIS",
        help=f"take '{name}' as a quoted pattern of ranks' files, and join them (repeatable)",
    )
    ways.add_argument(
        f"--constants{suffix}",
        dest=f"{name}_constants",
        action="store_true",
        help=f"add the constants of the SavedModel '{name}' to its variables",
    )


def opened(arguments: argparse.Namespace, name: str = "path") -> checkpoint.Checkpoint:
    """Open the checkpoint that `add_path` added."""
    given = vars(arguments)
    if not given[f"{name}_axes"]:
        return checkpoint.open(given[name], constants=given[f"{name}_constants"])
    from ..api.axes import read_axes

    axes: dict[str, int] = {}
    for text in given[f"{name}_axes"]:
        entry = re.fullmatch(r"(.*)=(-?[0-9]+)", text, re.DOTALL)
        for pattern, axis in ({entry[1]: int(entry[2])} if entry else read_axes(text)).items():
            axes.setdefault(pattern, axis)
    return checkpoint.join(given[name], axes)


def shortened(text: str, widest: int) -> str:
    return text if len(text) <= widest else text[:widest] + "..."


def add_filters(parser: argparse.ArgumentParser, rules_apply_to: str = "the source") -> None:
    parser.add_argument("--rules", metavar="FILE", help=f"TOML rules for {rules_apply_to}")
    for name, verb in [("include", "keep only"), ("exclude", "leave out")]:
        text = f"{verb} the tensors whose whole name matches (repeatable)"
        parser.add_argument(f"--{name}", action="append", metavar="REGEX", help=text)
    parser.add_argument("--drop-optimizer", action="store_true", help="leave out optimizer state")


def without_secrets(text: str) -> str:
    """Take the user name, password and query out of each URL in a text that quotes arguments."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def add_casting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=FLOATS, help="cast the floating-point tensors")
    text = "let a value that is too large for --dtype become infinite"
    parser.add_argument("--allow-overflow", action="store_true", help=text)


def complain(message: object) -> None:
    # A URL can arrive where none is expected, as a tensor's name or a rules file.
    print(f"gpuckpt: {printable(without_secrets(str(message)))}", file=sys.stderr)


def note_mixing(catalog: Catalog) -> None:
    if catalog.may_mix_saves:
        print(
            f"Not checked: that its {len(catalog.files):,} files come from the same save, "
            "which the format does not record"
        )


def note_inferred(catalog: Catalog, names: Iterable[str]) -> None:
    if inferred := sum(map(catalog.is_inferred, names)):
        print(f"{counted(inferred, 'shape')} inferred: a lost last shard would not show")


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """Provide a callback that draws a bar, or None if no terminal would show it."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(desc=label, unit="B", unit_scale=True, leave=False) as bar:

        def draw(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield draw
