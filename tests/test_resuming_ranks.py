"""A training run is saved on four gloo ranks, and resumed on three through `dcp.load`."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gpuckpt
from gpuckpt.torch import Reader
from tests.ranks import on_ranks
from tests.test_torch_reader import TABLE, failure


class Training:
    """An FSDP2 run. Every rank takes the same batch, so any number gives the same losses."""

    def __init__(self, seed):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(10, 25), nn.Tanh(), nn.Linear(25, 2))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)

    def state_dict(self):
        return dict(zip(["model", "optimizer"], get_state_dict(self.model, self.optimizer)))

    def load_state_dict(self, state):
        model, optimizer = state["model"], state["optimizer"]
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )

    def everything(self):
        return {"run": self, "scheduler": self.scheduler}

    def step(self):
        seeded = torch.Generator().manual_seed(self.scheduler.last_epoch)
        batch = torch.randn(8, 10, generator=seeded)
        loss = (self.model(batch) - batch[:, :2]).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss.item()


def train(folder):
    run, losses = Training(0), []
    for number in range(1, 8):
        losses.append(run.step())
        if number in (2, 3):
            dcp.save(run.everything(), checkpoint_id=folder / f"step-{number}")
    return losses[3:]


class Forgetful(DefaultLoadPlanner):
    def create_global_plan(self, plans):
        return [dcp.LoadPlan(plan.items) for plan in plans]


def resume(folder):
    found = {}
    for reader in (Reader, FileSystemReader):
        run = Training(1)
        dcp.load(run.everything(), storage_reader=reader(folder / "step-3"))
        found[reader.__name__] = [run.step() for _ in range(4)]
    is_last = dist.get_rank() == 2
    step, state = 2 if is_last else 3, {"w": torch.zeros(5, 7)}
    errors = {
        "steps": failure(run.everything(), Reader(folder / f"step-{step}")),
        "files": failure(state, Reader(folder / f"plain-{step}")),
        "absent": failure(run.everything(), Reader(folder / ("absent" if is_last else "step-3"))),
        "planner": failure(run.everything(), Reader(folder / "step-3"), Forgetful()),
    }
    with pytest.raises(TypeError, match=r"'0.weight' is a DTensor.*distributed.checkpoint.save"):
        gpuckpt.torch.save(folder / "out.safetensors", run.model)
    return found | {name: str(error) for name, error in errors.items()} | {"sum": state["w"].sum()}


def test_a_run_saved_on_four_ranks_resumes_on_three(tmp_path):
    expected = on_ranks(4, train, tmp_path)[0]
    for step in (2, 3):
        gpuckpt.torch.save(tmp_path / f"plain-{step}" / "model.safetensors", {"w": TABLE * step})
    for found in on_ranks(3, resume, tmp_path):
        assert found["Reader"] == found["FileSystemReader"]
        assert found["Reader"] == pytest.approx(expected, rel=1e-5)
        assert "different checkpoints, this one and rank 2's" in found["steps"]
        assert "tensor 'w' differs" in found["files"]
        assert found["sum"] == 0
        assert "absent" in found["absent"]
        assert "dropped each plan's storage_data" in found["planner"]
