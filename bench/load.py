"""Time `gpuckpt.load` on the CPU beside its peers and the read floor: python -m bench.load"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpuckpt

from .measure import check_agree, compare, machine, print_header, print_row
from .workloads import WORKLOADS, Workload, read_floor, write_with_tensorflow


def tensorflow_peers(path: str, workload: Workload) -> dict[str, Callable[[], dict[str, Any]]]:
    import tensorflow as tf

    names = sorted(workload.shapes)  # the order in which TensorFlow's reader is fastest

    def reader() -> dict[str, Any]:
        opened = tf.train.load_checkpoint(path)
        return {name: opened.get_tensor(name) for name in names}

    def restore() -> dict[str, Any]:
        specs, types = [""] * len(names), [tf.as_dtype(workload.dtype)] * len(names)
        op = tf.raw_ops.RestoreV2
        return dict(
            zip(names, op(prefix=path, tensor_names=names, shape_and_slices=specs, dtypes=types))
        )

    if workload.format == "tf-v1" and (workload.parts != (1, 1) or workload.dtype == "float16"):
        return {"RestoreV2": restore}  # load_checkpoint cannot read these
    return {"RestoreV2": restore, "load_checkpoint": reader}


def run(workload: Workload, folder: Path, repeats: int) -> None:
    path = str(folder / "model")
    write_with_tensorflow(path, workload)
    peers = tensorflow_peers(path, workload)
    ours = {"gpuckpt": lambda: gpuckpt.load(path, device="cpu")}
    for peer in peers.values():
        check_agree(ours["gpuckpt"](), peer())
    times = compare(
        {"floor": lambda: read_floor(folder), **ours, **peers}, workload.nbytes, repeats
    )
    best = min(peers, key=lambda name: times[name].seconds)
    floor, own, peer = (times[name].seconds for name in ("floor", "gpuckpt", best))
    extra = [max(0, times[name].peak_bytes - workload.nbytes) >> 20 for name in ("gpuckpt", best)]
    met = (peer / own >= workload.target or own <= 1.2 * floor) and extra[0] < 256
    print_row(
        f"{workload.title}, {workload.nbytes / 1e9:.2f} GB",
        f"{floor:.3f}",
        f"{peer:.3f} ({best})",
        f"{own:.3f}",
        f"{peer / own:.1f}x ({workload.target}x)",
        f"{own / floor:.2f}",
        f"{extra[0]} / {extra[1]}",
        "yes" if met else "no",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{machine()}; page cache warm; checksums on; best of {arguments.repeats}")
    print_header(
        *("Workload", "Floor s", "Peer s", "gpuckpt s", "Speed-up (target)", "Time / floor"),
        *("Extra MiB, gpuckpt / peer", "Met"),
    )
    for name in arguments.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            run(WORKLOADS[name], Path(folder), arguments.repeats)


if __name__ == "__main__":
    main()
