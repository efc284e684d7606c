"""Runs a generator in a new process, where a crash or a hang costs only its own results."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

LAUNCHER = [sys.executable, "-m", "bench.isolated"]
_MARK = "result: "  # libraries print too


class ProcessError(Exception):
    """The process crashed or ran out of time."""


def results(
    function: Callable[..., Iterator[Any]],
    *arguments: Any,
    seconds: float,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Any]:
    """Yield each result as it comes. Arguments and results travel as JSON."""
    command = [*LAUNCHER, function.__module__, function.__name__, json.dumps(arguments)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=errors,
            errors="replace",
            cwd=Path(__file__).parents[1],
            env={**os.environ, **(environment or {})},
        ) as process,
    ):
        late = threading.Event()

        def stop() -> None:
            late.set()
            process.kill()

        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            for line in process.stdout:
                if line.startswith(_MARK):
                    yield json.loads(line.removeprefix(_MARK))
            status = process.wait()
        finally:
            timer.cancel()
            process.kill()
        if late.is_set():
            raise ProcessError(f"not finished in {seconds:g} s")
        if status:
            errors.seek(0)
            last_line = errors.read().strip().rpartition("\n")[2]
            raise ProcessError(f"{last_line[:200]} (status {status})".strip())


def main() -> None:
    module, name, arguments = sys.argv[1:]
    function = getattr(importlib.import_module(module), name)
    for result in function(*json.loads(arguments)):
        print(f"\n{_MARK}{json.dumps(result)}", flush=True)


if __name__ == "__main__":
    main()
