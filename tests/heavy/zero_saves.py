"""Has real DeepSpeed train and save. `python -m tests.heavy.zero_saves` renews the fixtures."""

import os
import shutil
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.ranks import on_ranks
from tests.support import FIXTURES


class Run(NamedTuple):
    stage: int
    dtype: str = "float32"
    frozen: bool = True
    sub_group_size: int = 10**9  # stage 3 cuts each parameter group into parts of about this size


class Model(torch.nn.Module):
    """Its sizes are odd, so that partitions are padded and end amid rows."""

    def __init__(self, frozen):
        super().__init__()
        self.embed = torch.nn.Embedding(11, 5)
        self.conv = torch.nn.Conv1d(5, 7, 3, padding=1)
        self.mix = torch.nn.Linear(7, 5)
        self.gain = torch.nn.Parameter(torch.tensor(0.5))
        self.head = torch.nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight
        self.mix.weight.requires_grad = not frozen
        self.register_buffer("table", torch.randn(3, 5).bfloat16().T)
        self.register_buffer("shift", torch.randn(5).half())
        self.register_buffer("count", torch.arange(3))
        self.register_buffer("scratch", torch.ones(2), persistent=False)

    def forward(self, tokens):
        hidden = self.conv(self.embed(tokens).transpose(1, 2)).transpose(1, 2)
        return self.head(self.mix(hidden) * self.gain).float().square().mean()


def start(model, groups, run):
    """Return an engine on this rank's process group."""
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": run.dtype == "bfloat16"},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": run.stage,
            "sub_group_size": run.sub_group_size,
            "reduce_bucket_size": 1 << 20,
        },
    }
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def _train_and_save(folder, runs):
    for name, run in runs.items():
        torch.manual_seed(0)
        model = Model(run.frozen)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trained if parameter.ndim > 1]},
            {"params": [parameter for parameter in trained if parameter.ndim < 2]},
        ]
        engine = start(model, groups, run)
        engine.backward(engine(torch.randint(11, (2, 4))))
        engine.step()
        engine.save_checkpoint(folder / name, client_state={"epoch": 3})
        engine.destroy()


def save(folder, ranks, runs):
    on_ranks(ranks, _train_and_save, folder, runs)


def merged(folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    state = get_fp32_state_dict_from_zero_checkpoint(str(folder))
    # In stage 1 it loses the frozen parameter, which DeepSpeed itself would load from the module.
    for path in folder.glob("*/mp_rank_00_model_states.pt"):
        module = torch.load(path, weights_only=False)["module"]
        state.setdefault("mix.weight", module["mix.weight"])
    return {name: tensor.detach() for name, tensor in state.items()}


if __name__ == "__main__":
    from safetensors.torch import save_file

    root = FIXTURES / "zero"
    shutil.rmtree(root, ignore_errors=True)
    kept = {"1": Run(1), "2": Run(2, "bfloat16"), "3": Run(3, "bfloat16", sub_group_size=20)}
    save(root, 3, kept)
    for name in kept:
        tensors = {key: tensor.contiguous().clone() for key, tensor in merged(root / name).items()}
        save_file(tensors, root / f"{name}.safetensors")
        for script in (root / name).glob("*.py"):
            script.unlink()
