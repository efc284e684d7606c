"""Time gpuckpt on the CPU beside its peers, and print Markdown tables: python -m bench"""

import argparse
import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

from . import (
    buckets,
    chart,
    features,
    loads,
    measure,
    pretrained,
    processes,
    ranks,
    ready,
    scaling,
    torch_files,
    web,
)

# Each suite's parts take a folder and `tiny`, and yield contests.
CONTESTS = {
    "headline": {key: partial(loads.contests, key) for key in loads.HEADLINES},
    "awkward": {key: partial(loads.contests, key) for key in loads.AWKWARD},
    "features": {key: partial(features.contests, key) for key in features.INPUTS},
    "models": {
        "pretrained": pretrained.contests,
        "ready": ready.contests,
        "torch-files": torch_files.contests,
    },
    "others": {
        "merge": features.merging,
        "cli": processes.command_line,
        "remote": web.remote,
        "nginx": web.nginx,
        "s3": buckets.contests,
    },
}
# These print tables of their own.
REPORTS = {
    "import": processes.importing,
    "ranks": ranks.report,
    "scaling": scaling.report,
    "rules": scaling.rules,
}


def main(argv: list[str] | None = None) -> None:
    parts = {key: part for suite in CONTESTS.values() for key, part in suite.items()}
    names = [*CONTESTS, *REPORTS, *parts]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--only", default="", metavar="REGEX", help="time only the matching rows")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmarks run")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the headline loads")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["GPUCKPT_DEVICE"] = "cpu"
    sys.modules.setdefault("triton", None)  # torch may import it, which crashes after TensorFlow

    method = f"{measure.machine()}; to host memory; checksums on; median of {arguments.repeats}"
    print(method)
    chosen = [
        k for name in arguments.names or [*CONTESTS, *REPORTS] for k in CONTESTS.get(name, [name])
    ]
    speedups = {}
    if not parts.keys().isdisjoint(chosen):
        measure.print_header(*measure.COLUMNS)
    for key in sorted(chosen, key=REPORTS.__contains__):
        with tempfile.TemporaryDirectory() as folder:
            if key in REPORTS:
                REPORTS[key](Path(folder), arguments.tiny, arguments.repeats)
                continue
            for number, contest in enumerate(parts[key](Path(folder), arguments.tiny)):
                if re.search(arguments.only, contest.title):
                    outcome = measure.run(contest, arguments.repeats)
                    if key in loads.HEADLINES and not number:
                        speedups[contest.title.removeprefix("load: ")] = outcome
    if arguments.chart:
        arguments.chart.write_text(chart.draw(speedups, method))


if __name__ == "__main__":
    main()
