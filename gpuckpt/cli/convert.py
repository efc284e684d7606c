"""Rewrite a checkpoint as safetensors or as TensorFlow V2 or V1."""

import argparse

from .terminal import OK, add_casting, add_filters, add_path, opened, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser, "source")
    parser.add_argument("destination", help="a .safetensors file, a prefix, or a folder of shards")
    parser.add_argument(
        "--format",
        choices=("tf", "tf-v1", "safetensors"),
        help="default: safetensors if the destination ends so, else tf (V2)",
    )
    add_casting(parser)
    add_filters(parser)
    parser.add_argument("--drop-metadata", action="store_true", help="leave out the metadata")
    parser.add_argument("--shards", type=int, default=1, help="the number of data files")
    parser.add_argument(
        "--partition",
        action="append",
        default=[],
        type=_partition,
        metavar="NAME=4,1",
        help="cut a tensor into this many parts along each axis (repeatable)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the destination")
    parser.add_argument("--dry-run", action="store_true", help="check and report; write nothing")
    parser.add_argument("--no-verify", action="store_true", help="skip the source's checksums")


def _partition(text: str) -> tuple[str, list[int]]:
    name, _, counts = text.rpartition("=")
    try:
        return name, [int(count) for count in counts.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=4,1, not {text!r}") from None


def run(arguments: argparse.Namespace) -> int:
    from ..api.converting import convert

    same = ("format", "shards", "overwrite", "include", "exclude", "drop_optimizer", "dry_run")
    with opened(arguments, "source") as source, progress_bar("convert") as progress:
        report = convert(
            source,
            arguments.destination,
            arguments.rules,
            arguments.dtype,
            partitions=dict(arguments.partition),
            metadata={} if arguments.drop_metadata else None,
            verify=not arguments.no_verify,
            allow_overflow=arguments.allow_overflow,
            progress=progress,
            **{name: getattr(arguments, name) for name in same},
        )
    print(report)
    return OK
