"""A real S3 server on loopback: SeaweedFS, which checks signatures and rights."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.mock_buckets import OFFLINE

BUCKET, PUBLIC = "files", "public"
REGION = "us-east-1"
_RIGHTS = {
    "owner": ["Admin", "Read", "List", "Write"],
    "reader": ["Read", "List"],
    "getter": ["Read"],
}
_SERVICES = "master", "volume", "filer", "s3"


class Seaweed(NamedTuple):
    endpoint: str
    secure_endpoint: str | None

    def options(self, user="reader"):
        """Return the `storage_options` of one of the users."""
        return {
            "endpoint_url": self.endpoint,
            "key": user,
            "secret": _secret(user),
            "client_kwargs": {"region_name": REGION},
        }

    def client(self, user="owner", **config):
        import boto3
        from botocore.config import Config

        session = boto3.Session(user, _secret(user), region_name=REGION)
        return session.client("s3", endpoint_url=self.endpoint, config=Config(**config))

    def upload(self, folder, bucket=BUCKET):
        client = self.client()
        for path in folder.rglob("*"):
            if path.is_file():
                client.upload_file(str(path), bucket, str(path.relative_to(folder)))


def _secret(user):
    return f"dummy-secret-of-{user}"


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(each).getsockname()[1] for each in sockets]


def _identities():
    users = [
        {
            "name": user,
            "credentials": [{"accessKey": user, "secretKey": _secret(user)}],
            "actions": actions,
        }
        for user, actions in _RIGHTS.items()
    ]
    return {"identities": [*users, {"name": "anonymous", "actions": [f"Read:{PUBLIC}"]}]}


def _wait_until_writable(server, process, log):
    from botocore.exceptions import BotoCoreError, ClientError

    client = server.client(retries={"total_max_attempts": 1})
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(BotoCoreError, ClientError):
            there = {bucket["Name"] for bucket in client.list_buckets()["Buckets"]}
            for bucket in {BUCKET, PUBLIC} - there:
                client.create_bucket(Bucket=bucket)
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(1 << 16))
            return
        time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


@contextlib.contextmanager
def seaweed(certificate=None, key=None):
    """Run `weed` from the path, with two buckets.

    With a certificate it serves TLS too, to clients that show the same one.
    """
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    *numbers, secure_port = _free_ports(len(names) + 1)
    ports = dict(zip(names, numbers))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, OFFLINE),
    ):
        config, log = Path(folder, "s3.json"), Path(folder, "log")
        config.write_text(json.dumps(_identities()))
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",  # so it holds no election
            "volume.max": 32,
            "filer.localSocket": f"{folder}/filer.sock",
            "s3": "true",
            "s3.config": config,
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.port.iceberg": 0,
        }
        if certificate:
            flags |= {
                "s3.port.https": secure_port,
                "s3.cert.file": certificate,
                "s3.key.file": key,
                "s3.cacert.file": certificate,
                "s3.tlsVerifyClientCert": "true",
            }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        try:
            secure = certificate and f"https://127.0.0.1:{secure_port}"
            server = Seaweed(f"http://127.0.0.1:{ports['s3.port']}", secure)
            _wait_until_writable(server, process, log)
            yield server
        finally:
            process.kill()
            process.wait()
            for service in _SERVICES:  # no flag moves these
                port = ports[f"{service}.port.grpc"]
                Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)
