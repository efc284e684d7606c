"""Loads from a real S3 server on loopback. It needs SeaweedFS's `weed` on the path."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import gpuckpt
from tests.seaweed import BUCKET, REGION, Seaweed, seaweed

from .measure import Contest
from .rivals import RIVALS
from .sockets import RANGE, receive_floor
from .workloads import Workload, transformer

_THREADS = 12


def contests(folder: Path, tiny: bool) -> Iterator[Contest]:
    if not shutil.which("weed"):
        print("| S3: skipped, as SeaweedFS's `weed` is not on the path |")
        return
    workload = Workload(transformer(18)).sized(tiny)
    source, copy = folder / "in", folder / "copy"
    gpuckpt.save(source / "model", workload.tensors(), "safetensors", shards=4)
    sizes = {f"model/{file.name}": file.stat().st_size for file in (source / "model").iterdir()}

    def clear() -> None:
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir()

    with seaweed() as server:
        server.upload(source)
        os.sync()  # write-back must not run beside the timed loads
        url, options = f"s3://{BUCKET}/model", server.options()
        ours = partial(gpuckpt.load, url, device="cpu", storage_options=options)
        client = server.client("reader", max_pool_connections=64)
        sign = partial(client.generate_presigned_url, "get_object")
        signed = {sign({"Bucket": BUCKET, "Key": key}): size for key, size in sizes.items()}
        floor = partial(receive_floor, signed, _THREADS)
        title = f"load from S3, 4 shards, {workload.nbytes / 1e9:.2f} GB"
        downloads = {
            "boto3, then load": partial(_with_boto3, client, sizes, copy),
            "s3fs, then load": partial(_with_s3fs, url, options, copy),
        }
        yield Contest(title, ours, downloads, workload.nbytes, 2, floor, clear)
        if find_spec("runai_model_streamer_s3"):
            files = [f"s3://{BUCKET}/{key}" for key in sizes if key.endswith(".safetensors")]
            streamer = {"Run:ai": partial(_with_runai, server, files)}
            yield Contest(f"{title}, beside Run:ai", ours, streamer, workload.nbytes, 1, floor)


def _with_boto3(client: Any, sizes: dict[str, int], copy: Path) -> Any:
    from boto3.s3.transfer import TransferConfig, create_transfer_manager

    config = TransferConfig(
        max_concurrency=_THREADS, multipart_chunksize=RANGE, io_chunksize=1 << 20
    )
    with create_transfer_manager(client, config) as manager:
        transfers = [manager.download(BUCKET, key, str(copy / Path(key).name)) for key in sizes]
        for transfer in transfers:
            transfer.result()
    return gpuckpt.load(copy, device="cpu")


def _with_s3fs(url: str, options: dict[str, Any], copy: Path) -> Any:
    import s3fs

    filesystem = s3fs.S3FileSystem(**options, config_kwargs={"max_pool_connections": 64})
    filesystem.get(f"{url}/", str(copy), recursive=True, chunksize=RANGE, max_concurrency=4)
    return gpuckpt.load(copy, device="cpu")


def _with_runai(server: Seaweed, files: list[str]) -> Any:
    options = server.options()
    settings = {
        "AWS_ENDPOINT_URL": server.endpoint,
        "AWS_ACCESS_KEY_ID": options["key"],
        "AWS_SECRET_ACCESS_KEY": options["secret"],
        "AWS_DEFAULT_REGION": REGION,
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    }
    with mock.patch.dict(os.environ, settings):
        return RIVALS["Run:ai"].cold["direct"](files, "cpu")  # the one with its own defaults
