"""A model that is ready to run, beside transformers' own `from_pretrained`."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .measure import Contest

_BLOCK = 128


def contests(folder: Path, tiny: bool, device: str = "cpu") -> Iterator[Contest]:
    import transformers

    transformers.logging.disable_progress_bar()
    depth = 1 if device == "cpu" else 8  # the targets on a GPU are for 8 GB or more
    experts = transformers.Qwen3MoeConfig(  # 24 layers have 9,000 experts' tensors of 120 KiB
        num_hidden_layers=2 if tiny else 24 * depth,
        num_experts=12 if tiny else 125,
        hidden_size=256,
        moe_intermediate_size=240,
        num_attention_heads=4,
        vocab_size=1024,
    )
    dense = transformers.LlamaConfig(
        num_hidden_layers=1 if tiny else 10 * depth,
        hidden_size=256 if tiny else 2048,
        intermediate_size=512 if tiny else 5632,
        num_key_value_heads=16,
        vocab_size=1024 if tiny else 16384,
    )
    nbytes = _write(experts, folder / "experts")
    yield _contest("a mixture of experts", folder / "experts", nbytes, 4, device)
    nbytes = _write(dense, folder / "dense")
    yield _contest("a dense model", folder / "dense", nbytes, 2, device)
    quantise(folder / "dense", folder / "float8", (_BLOCK, _BLOCK))
    os.sync()
    yield _contest("a dense model from block-scaled float8", folder / "float8", nbytes, 2, device)


def _write(config, folder: Path) -> int:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    weights = model.to_empty(device="cpu").state_dict().values()
    for tensor in weights:
        tensor.uniform_(-0.05, 0.05)
    model.save_pretrained(folder)
    os.sync()  # write-back must not run beside the timed loads
    return sum(tensor.nbytes for tensor in weights)


def quantise(source: Path, folder: Path, block: tuple[int, int]) -> None:
    """Write a model's projections as float8 with a scale for each block, to be dequantised."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        shape = tensors[name].shape
        blocks = tensors[name].float().view(-1, block[0], shape[1] // block[1], block[1])
        scale = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        tensors[name] = (blocks / scale).to(torch.float8_e4m3fn).view(shape)
        tensors[f"{name}_scale_inv"] = scale.squeeze((1, 3))
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "fp8", "weight_block_size": block, "dequantize": True}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))


def _contest(title: str, path: Path, nbytes: int, target: int, device: str) -> Contest:
    import torch
    from transformers import AutoModelForCausalLM

    from gpuckpt.transformers import from_pretrained

    def ready(load):
        model = load(path, device_map=None if device == "cpu" else device)
        if device == "cpu":
            _own(model, path)
        else:
            torch.cuda.synchronize(device)
        return model.state_dict()

    return Contest(
        f"from_pretrained: {title}, {nbytes / 1e9:.2f} GB",
        partial(ready, partial(from_pretrained, AutoModelForCausalLM)),
        {"transformers": partial(ready, AutoModelForCausalLM.from_pretrained)},
        nbytes,
        target if device == "cpu" else 2,
    )


def _own(model, folder: Path) -> None:
    """Clone the parameters that are still views of a mapped file, and no others."""
    real = str(folder.resolve())
    mapped = [
        range(*(int(edge, 16) for edge in line.split()[0].split("-")))
        for line in Path("/proc/self/maps").read_text().splitlines()
        if real in line
    ]
    for parameter in model.parameters() if mapped else ():
        if any(parameter.data_ptr() in addresses for addresses in mapped):
            parameter.data = parameter.data.clone()
