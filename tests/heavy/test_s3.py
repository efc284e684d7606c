"""Loads from SeaweedFS, which checks every signature and right."""

import base64
import contextlib
import os
import subprocess

import numpy as np
import pytest

import gpuckpt
from bench import buckets, measure
from gpuckpt import CheckpointError
from gpuckpt.cli import main
from tests.seaweed import BUCKET, PUBLIC, seaweed
from tests.support import assert_all_same, assert_same, values

# The first takes several requests.
ARRAYS = {"a": values("float32", (3000, 3000)), "b": values("int8", (5,)), "c": np.zeros(0)}
ODD_NAME = "a b+c%20d=é&(1)~'.safetensors"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-out", path, "-keyout", path.with_suffix(".key")], check=True)
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    gpuckpt.save(folder / "tf" / "m", ARRAYS, partitions={"a": (1, 3)}, shards=3)
    gpuckpt.save(folder / "hf", ARRAYS, "safetensors", shards=2)
    gpuckpt.save(folder / ODD_NAME, ARRAYS)
    return folder


@pytest.fixture(scope="module")
def server(files, certificate):
    with seaweed(certificate, certificate.with_suffix(".key")) as server:
        server.upload(files)
        server.upload(files / "hf", PUBLIC)
        yield server


def load(server, path, user="reader", **options):
    options = server.options(user) | options
    return gpuckpt.load(f"s3://{BUCKET}/{path}", device="cpu", storage_options=options)


@pytest.mark.parametrize("user", ["reader", "getter"])
@pytest.mark.parametrize("path", ["tf/m", "hf", "hf/model-00001-of-00002.safetensors", ODD_NAME])
def test_with_and_without_the_right_to_list(server, user, path):
    assert_all_same(load(server, path, user), ARRAYS)


def test_a_restore_that_transposes(server):
    out, rules = np.zeros((3000, 3000), "f4"), [gpuckpt.Rule("a", permute=(1, 0))]
    url = f"s3://{BUCKET}/tf/m"
    gpuckpt.restore({"a": out}, url, rules, False, storage_options=server.options())
    assert_same(out, ARRAYS["a"].T)


def test_anonymous_access(server):
    options = {"endpoint_url": server.endpoint, "anon": True}
    assert_all_same(gpuckpt.load(f"s3://{PUBLIC}", device="cpu", storage_options=options), ARRAYS)
    with pytest.raises(CheckpointError, match=r"none that you may read.*AccessDenied"):
        gpuckpt.load(f"s3://{BUCKET}/hf", storage_options=options)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [({"key": "nobody"}, "expired or are not valid"), ({"secret": "hunter22"}, "SignatureDoesNot")],
)
def test_wrong_credentials_are_named(server, wrong, cause):
    with pytest.raises(CheckpointError, match=cause):
        load(server, "hf", **wrong)


def test_a_mistyped_bucket(server):
    with pytest.raises(CheckpointError, match="NoSuchBucket"):
        gpuckpt.load("s3://fiels/hf", storage_options=server.options())


def test_the_command_line_takes_a_profile(server, tmp_path, monkeypatch):
    options = server.options("getter")
    (tmp_path / "config").write_text(
        f"[profile work]\nendpoint_url = {server.endpoint}\n"
        f"aws_access_key_id = {options['key']}\naws_secret_access_key = {options['secret']}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    assert main(["verify", f"s3://{BUCKET}/tf/m"]) == 0


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
@pytest.mark.parametrize("trust", ["option", "environment", "anyone"])
def test_tls(server, certificate, monkeypatch, trust):
    verify = {"option": str(certificate), "environment": None, "anyone": False}[trust]
    if trust == "environment":
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    options = {
        "endpoint_url": server.secure_endpoint,
        "client_kwargs": {"verify": verify},
        "config_kwargs": {"client_cert": (str(certificate), str(certificate.with_suffix(".key")))},
    }
    assert_all_same(load(server, "hf", **options), ARRAYS)


def test_an_unknown_authority_is_not_trusted(server, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    once = {"retries": {"total_max_attempts": 1}}
    with pytest.raises(CheckpointError, match=r"certificate verify failed|SSL validation"):
        load(server, "hf", endpoint_url=server.secure_endpoint, config_kwargs=once)


def test_an_object_that_is_encrypted_with_the_user_s_key(server, files):
    key = base64.b64encode(os.urandom(24)).decode()
    secret = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": key}
    data = (files / ODD_NAME).read_bytes()
    server.client().put_object(Bucket=BUCKET, Key="own/m.safetensors", Body=data, **secret)
    assert_all_same(load(server, "own/m.safetensors", s3_additional_kwargs=secret), ARRAYS)
    with pytest.raises(CheckpointError, match=r"(?i)m\.safetensors: .*encrypt"):
        load(server, "own/m.safetensors")


def test_versions(server, tmp_path):
    def upload(seed):
        gpuckpt.save(tmp_path / f"{seed}.safetensors", {"w": values("float32", (50_000,), seed)})
        data = (tmp_path / f"{seed}.safetensors").read_bytes()
        return client.put_object(Bucket="versions", Key="m.safetensors", Body=data)["VersionId"]

    client, options = server.client(), server.options() | {"version_aware": True}
    client.create_bucket(Bucket="versions")
    client.put_bucket_versioning(Bucket="versions", VersioningConfiguration={"Status": "Enabled"})
    url = f"s3://versions/m.safetensors?versionId={upload('old')}"
    with gpuckpt.open("s3://versions", storage_options=options) as latest:
        upload("new")
        with pytest.raises(CheckpointError, match="the file changed"):
            latest.read("w")
    found = gpuckpt.load(url, device="cpu", storage_options=options)
    assert_same(found["w"], values("float32", (50_000,), "old"))


def test_a_folder_marker(server, files):
    client = server.client()
    client.put_object(Bucket=BUCKET, Key="run.ckpt/")
    client.upload_file(str(files / ODD_NAME), BUCKET, "run.ckpt/model.safetensors")
    assert_all_same(load(server, "run.ckpt"), ARRAYS)


def test_the_benchmark_runs(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(buckets, "seaweed", lambda: contextlib.nullcontext(server))
    monkeypatch.setattr(measure, "_SHORT", 0)
    for contest in buckets.contests(tmp_path, True):
        measure.run(contest, 1)
    assert ", then load |" in capsys.readouterr().out
