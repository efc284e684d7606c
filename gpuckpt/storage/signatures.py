"""Tells from its bytes what a file is, so that an error can name it."""

import re
from collections.abc import Callable
from typing import NamedTuple

HEAD, TAIL = 512, 4096  # the bytes that are looked at
LFS_POINTER = b"version https://git-lfs"
# The pickled number with which `torch.save` began a file before PyTorch 1.6, in any protocol.
OLD_TORCH = re.compile(rb"\x80[\2-\5](\x95.{8})?\x8a\n\x6c\xfc\x9c\x46\xf9 j\xa8P\x19", re.DOTALL)
ZIP = b"PK\3\4"


class Signature(NamedTuple):
    description: str
    is_foreign: bool = True  # as opposed to a download that went wrong
    is_zip: bool = False


def _unread(what: str, remedy: str = "", *, is_zip: bool = False) -> Signature:
    hint = f"; {remedy}" if remedy else ""
    return Signature(f"{what}, which gpuckpt does not read{hint}", is_zip=is_zip)


TORCH_ZIP = Signature("a torch.save file; open it by its own name", is_foreign=False, is_zip=True)
TORCH_OLD = TORCH_ZIP._replace(is_zip=False)
TORCHSCRIPT = _unread(
    "a TorchScript archive", "torch.save the state_dict() of what torch.jit.load gives", is_zip=True
)
TORCH_SAVES = (TORCH_ZIP, TORCH_OLD)
ORBAX = _unread("an Orbax checkpoint", "restore it with Orbax, and write it with gpuckpt.save")
_KERAS = "load it with Keras, and write the weights with gpuckpt.save"
_FLAX = _unread("a Flax msgpack file", "restore it with Flax, and write it with gpuckpt.save")
_TEXT_GRAPH = _unread("a graph in text form (.pbtxt)", "have TensorFlow write it as a binary .pb")
_BY_MEMBER = (
    (b"/constants.pkl", TORCHSCRIPT),
    (b"model.weights.", _unread("a .keras archive", _KERAS, is_zip=True)),
    (b"/archive_format", _unread("a torch.export archive", is_zip=True)),
    (b"/data.pkl", TORCH_ZIP),
    (b".npy", _unread("a .npz archive", "use numpy.load", is_zip=True)),
    (b"", Signature("a zip archive; unpack it first", is_zip=True)),
)
_BY_START = (
    (
        (LFS_POINTER,),
        Signature("a Git LFS pointer; fetch the real file with `git lfs pull`", is_foreign=False),
    ),
    (
        (b"<!doctype", b"<html", b"<?xml"),
        Signature("a web page; download it again from the raw link", is_foreign=False),
    ),
    ((b"node {", b"saved_model_schema_version", b"meta_graphs {", b"meta_info_def {"), _TEXT_GRAPH),
    (
        (b"\x1f\x8b\x08", b"\xfd7zxz", b"bzh9", b"\x28\xb5\x2f\xfd"),
        Signature("a compressed file; unpack it first"),
    ),
    ((b"\x89hdf",), _unread("an HDF5 file", _KERAS)),
    ((b"\x80\x04\x95", b"\x80\x05\x95"), _unread("a pickle")),
    ((b"\x93numpy",), _unread("a .npy file", "use numpy.load")),
    ((b"gguf",), _unread("a GGUF file")),
    ((b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"), ORBAX),
)
# A map whose first key is a short word.
_MSGPACK = re.compile(rb"(?:[\x81-\x8f]|\xde..)(?:([\xa1-\xbf])|\xd9(.))([ -~]+)", re.DOTALL)


def identify(path: str, head: bytes, tail: Callable[[], bytes]) -> Signature | None:
    if head.startswith(ZIP):
        # The first member's name is at the start, and the directory with the last ones at the end.
        first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        names = first + b"".join(tail().partition(b"PK\1\2")[1:])
        return next(found for member, found in _BY_MEMBER if member in names)
    if OLD_TORCH.match(head):
        return TORCH_OLD
    if head[257:262] == b"ustar":
        if head.startswith((b"sys_info", b"././@PaxHeader")) and path.endswith((".pt", ".pth")):
            return _unread("the tar form of the first PyTorch", "torch.load it and save it again")
        return Signature("a tar archive; unpack it first")
    start = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    for marks, found in _BY_START:
        if start.startswith(marks):
            return found
    if path.endswith(".pbtxt"):
        return _TEXT_GRAPH
    # The size that begins a safetensors file can look like one, but ends in zeros.
    match = head[4:8] != bytes(4) and _MSGPACK.match(head)
    if match and len(match[3]) >= (match[1][0] & 31 if match[1] else match[2][0]):
        return _FLAX
    return None
