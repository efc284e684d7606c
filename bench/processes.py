"""Work that takes new processes: the command line and importing."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .features import INPUTS
from .measure import Contest, compare, duration, print_header, print_row

_LOOP = """
import sys, tensorflow as tf
readers = [tf.train.load_checkpoint(path) for path in sys.argv[1:3] if "." not in path[-12:]]
names = sorted(readers[0].get_variable_to_shape_map())
tensors = ((name, readers[0].get_tensor(name)) for name in names)
"""
_SCRIPTS = {
    "load": "dict(tensors)",
    "verify": "for _ in tensors: pass",
    "diff": "assert all((array == readers[1].get_tensor(name)).all() for name, array in tensors)",
    "convert": "import safetensors.numpy as s; s.save_file(dict(tensors), sys.argv[2])",
}


def _python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def command_line(folder: Path, tiny: bool) -> Iterator[Contest]:
    """Whole commands, imports included, so a load here is the first of its process."""
    out = folder / "out.safetensors"
    for key in ("small", "large")[: 2 - tiny]:
        workload = INPUTS[key].sized(tiny)
        path = workload.write(folder / key)
        ours = partial(_python, "-m", "gpuckpt")
        if key == "small":
            tool = partial(_python, "-m", "tensorflow.python.tools.inspect_checkpoint")
            peer = {"inspect_checkpoint": partial(tool, f"--file_name={path}")}
            yield Contest("ls, CLI: small", partial(ours, "ls", path), peer, 0, 10)
        for command, script in _SCRIPTS.items():
            paths = [path, *{"diff": [path], "convert": [out]}.get(command, [])]
            yield Contest(
                f"{command}, CLI: {key}",
                partial(ours, command, *paths),
                {"a TensorFlow script": partial(_python, "-c", _LOOP + script, *paths)},
                workload.nbytes,
                before=partial(out.unlink, missing_ok=True),
            )


def importing(folder: Path, tiny: bool, repeats: int) -> None:
    lines = "import numpy", "from gpuckpt import load"
    runs = {line: partial(_python, "-c", line) for line in lines}
    numpy, ours = (timing.seconds for timing in compare(runs, 0, 4 * repeats).values())
    print_header(*lines, "Added", "Target")
    print_row(duration(numpy), duration(ours), duration(ours - numpy), "under 100 ms")
