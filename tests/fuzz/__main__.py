"""Usage: python -m tests.fuzz TARGET SECONDS [libFuzzer options]. It needs atheris."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gpuckpt"]):
    import gpuckpt.formats.pytorch.dcp  # else they would be imported later, and not be watched
    import gpuckpt.formats.pytorch.saved
    import gpuckpt.formats.pytorch.zero  # noqa: F401
    from tests.fuzz.targets import SEPARATOR, TARGETS, run

target, seconds, *options = TARGETS[sys.argv[1]], *sys.argv[2:]
with tempfile.TemporaryDirectory() as name:
    work, corpus = Path(name, "work"), Path(name, "corpus")
    work.mkdir()
    corpus.mkdir()
    for number, parts in enumerate(target.seeds(work)):
        (corpus / str(number)).write_bytes(SEPARATOR.join(parts))
    limits = [f"-max_total_time={seconds}", "-rss_limit_mb=1024", "-timeout=10", "-max_len=8192"]
    atheris.Setup([sys.argv[0], *limits, *options, str(corpus)], partial(run, target, work))
    atheris.Fuzz()
