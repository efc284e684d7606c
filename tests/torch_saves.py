"""Writes `torch.save` files, and turns what `torch.load` gives into what gpuckpt should."""

import argparse

import numpy as np
import torch

from gpuckpt.core.dtypes import numpy_dtype


def save(value, path, form="zip", protocol=2):
    with open(path, "wb") as file:
        torch.save(
            value, file, pickle_protocol=protocol, _use_new_zipfile_serialization=form == "zip"
        )


def as_numpy(tensor):
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor.detach())
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    return dense.view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def flattened(value, name=""):
    if isinstance(value, torch.Tensor):
        return {name[1:] or "tensor": as_numpy(value)}
    if not isinstance(value, dict | list | tuple):
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {n: a for key, item in items for n, a in flattened(item, f"{name}.{key}").items()}


def write_seeds(folder):
    """Save a little of everything, for the fuzzers."""
    base, layer = torch.arange(24.0), torch.nn.Linear(2, 1, bias=False)
    layer.register_buffer("unsaved", base[:1], persistent=False)
    tagged = torch.ones(2, 2, dtype=torch.int16)
    tagged.note = b"x"
    state = {
        "views": [base.view(2, 3, 4).mT, base[3::2], base[:2].expand(3, 2)],
        "others": (torch.ones(2, dtype=torch.uint16), torch.ones(3, dtype=torch.uint16), tagged),
        "packed": torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "layer": layer,
        "args": argparse.Namespace(lr=np.float32(0.5), shape=torch.Size([2]), sizes=[[1], {2}]),
    }
    for protocol in (2, 4):
        save(state, folder / f"{protocol}.zip.pt", "zip", protocol)
        # The old form would record a module's source, and its path.
        save(state | {"layer": layer.weight}, folder / f"{protocol}.old.pt", "old", protocol)
