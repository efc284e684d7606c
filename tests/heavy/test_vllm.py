"""Real vLLM models on the CPU get the same parameters as from its default loader."""

import contextlib
import functools
import importlib
import itertools
import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers

import gpuckpt
import gpuckpt.torch
from gpuckpt.devices.host import HostDevice

SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
SIZES = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MODELS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


@contextlib.contextmanager
def worker(folder, rank=0, count=1):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SETTINGS.items():
            patch.setenv(name, value)
        from vllm import config, distributed, platforms, plugins

        # It would choose kernels, which the published wheel has only for GPUs.
        patch.setattr(platforms.current_platform, "check_and_update_config", lambda config: None)
        # In a worker the loaders may come before the plugins. The last test has the other order.
        importlib.import_module("vllm.model_executor.model_loader")
        plugins.load_general_plugins()
        with config.set_current_vllm_config(config.VllmConfig()):
            store = f"file://{folder}/store"
            distributed.init_distributed_environment(count, rank, store, rank, "gloo")
            distributed.ensure_model_parallel_initialized(count, 1)
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture(scope="module", autouse=True)
def vllm(tmp_path_factory):
    with worker(tmp_path_factory.mktemp("ranks")):
        yield


def write(folder, family):
    config = transformers.AutoConfig.for_model(family, **SIZES, **MODELS[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_()
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="100kB")
    assert len(list(folder.glob("*.safetensors"))) > 2


def loader_for(format):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    return get_model_loader(LoadConfig(load_format=format, use_tqdm_on_load=False))


def parameters(folder, format, prepare=lambda model: None):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32}
    config = EngineArgs(str(folder), load_format=format, **options).create_engine_config()
    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        model = loader.create_model(config, config.model_config)
        for parameter in model.parameters():
            parameter.data.fill_(7)  # else memory that the last model left could pass for loaded
        prepare(model)
        loader.load_weights(model, config.model_config)
    return dict(model.named_parameters())


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


@pytest.fixture
def streamed(monkeypatch):
    """The names that gpuckpt has read."""
    names, real = [], gpuckpt.torch.iterate

    def iterate(*arguments, **options):
        for name, tensor in real(*arguments, **options):
            names.append(name)
            yield name, tensor

    monkeypatch.setattr(gpuckpt.torch, "iterate", iterate)
    return names


@pytest.mark.parametrize("family", MODELS)
def test_models_get_the_default_loaders_parameters(tmp_path, family, streamed):
    write(tmp_path, family)
    stray = {"model.norm.weight": torch.zeros(128)}
    safetensors.torch.save_file(stray, tmp_path / "not-in-the-index.safetensors")
    assert_equal(parameters(tmp_path, "gpuckpt"), parameters(tmp_path, "auto"))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert sorted(streamed) == sorted(index["weight_map"])


def load_in_parallel(rank, folder):
    from gpuckpt.engine.worker import Worker

    def fail_after(count, model):
        def load_weights(weights):
            list(itertools.islice(weights, count))
            raise ZeroDivisionError

        if rank == 1:
            model.load_weights = load_weights

    sizes, read = [], Worker._read
    Worker._read = lambda worker, chunk: sizes.append(chunk.size) or read(worker, chunk)
    # Tiny files then take several rounds, and both workers read.
    HostDevice.limits = HostDevice.limits._replace(chunk=4096, round=8192)
    with worker(folder, rank, 2):
        for family in ("llama", "mixtral"):
            sizes.clear()
            ours = parameters(folder / family, "gpuckpt")
            assert_equal(ours, parameters(folder / family, "auto"))
            assert ours["model.layers.0.self_attn.o_proj.weight"].shape == (128, 64)
            index = json.loads((folder / family / "model.safetensors.index.json").read_text())
            total = torch.tensor(sum(sizes))
            torch.distributed.all_reduce(total)
            assert total == index["metadata"]["total_size"] > 1.5 * sum(sizes)
        # Within a file, between two, and after the last.
        for count in (*range(6), None):
            with pytest.raises(ZeroDivisionError if rank else gpuckpt.CheckpointError) as kept:
                parameters(folder / "llama", "gpuckpt", functools.partial(fail_after, count))
            assert rank or str(kept.value).startswith("rank 1 ")


def test_tensor_parallel_workers_read_the_files_once_between_them(tmp_path):
    for family in ("llama", "mixtral"):
        write(tmp_path / family, family)
    torch.multiprocessing.spawn(load_in_parallel, (tmp_path,), 2)


def weights(folder, format, experts=None, **options):
    loader = loader_for(format)
    loader.local_expert_ids = experts
    return dict(loader._get_weights_iterator(loader.Source(str(folder), None, **options)))


def test_prefixes_and_filters_are_kept(tmp_path, streamed):
    write(tmp_path / "draft", "qwen3_moe")
    options = {
        "experts": {1, 2},
        "subfolder": "draft",
        "prefix": "draft.",
        "is_unused_weight": lambda name: "layers.0." not in name,
    }
    ours = weights(tmp_path, "gpuckpt", **options)
    assert_equal(ours, weights(tmp_path, "auto", **options))
    assert {name.split(".")[5] for name in streamed if ".experts." in name} == {"1", "2"}
    assert len(ours) < len(weights(tmp_path / "draft", "gpuckpt", {1, 2}))


def test_the_choice_of_files_is_kept(tmp_path):
    def add(name, value):
        nonlocal tmp_path
        tmp_path = tmp_path.rename(f"{tmp_path}-{value}")  # vLLM remembers what a folder held
        save = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
        save({"w": torch.tensor([value])}, tmp_path / name)
        ours = weights(tmp_path, "gpuckpt")
        assert_equal(ours, weights(tmp_path, "auto"))
        return ours["w"].item()

    assert add("pytorch_model.bin", 1) == 1
    assert add("part-10.safetensors", 2) == 2
    assert add("part-9.safetensors", 3) == 2
    assert add("consolidated.safetensors", 4) == 4


def test_a_truncated_file_is_named(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(99)}, path := tmp_path / "model.safetensors")
    os.truncate(path, path.stat().st_size - 4)
    with pytest.raises(gpuckpt.CheckpointError, match=r"model\.safetensors"):
        weights(tmp_path, "gpuckpt")


PLUGINS = """
import json, sys
from vllm.plugins import load_general_plugins

earlier = set(sys.modules)
load_general_plugins()
from_plugins = set(sys.modules) - earlier

from vllm.config import LoadConfig
from vllm.model_executor.model_loader import get_model_loader

loader = get_model_loader(LoadConfig(load_format="gpuckpt"))
print(json.dumps([list(from_plugins), list(sys.modules), type(loader).__module__]))
"""


def test_other_users_import_only_the_plugin():
    out = subprocess.check_output([sys.executable, "-c", PLUGINS], text=True)
    from_plugins, at_the_end, home = json.loads(out.splitlines()[-1])
    assert "gpuckpt.vllm" in from_plugins
    assert "vllm.model_executor.model_loader" not in from_plugins
    assert home == "gpuckpt.vllm.loader"
    ours = {name for name in at_the_end if name.startswith("gpuckpt.")}
    assert ours <= {"gpuckpt.core", "gpuckpt.core.errors", "gpuckpt.vllm", home}
