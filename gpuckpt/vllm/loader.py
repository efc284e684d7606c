"""vLLM's default loader, with gpuckpt reading the files that it chooses.

Every worker imports this, so the rest is imported on use. Those who choose another format then pay
nothing, and do not suffer if their vLLM lacks a helper.
"""

import contextlib
import copy
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

if TYPE_CHECKING:
    from ..engine.team import Team

Weights = Iterator[tuple[str, Any]]


class _Shared(NamedTuple):
    """The workers that read a model's files between them."""

    group: Any
    team: "Team"
    loops: contextlib.ExitStack


class Loader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        # The default loader chooses files by the format's name, and refuses any but its own.
        load_config = copy.copy(load_config)
        load_config.load_format = "auto"
        super().__init__(load_config)
        self._shared: _Shared | None = None  # outside `load_weights` a worker may be alone

    def load_weights(self, model: Any, model_config: Any) -> None:
        from ..torch.ranks import team_of

        self._init_ep_weight_filter(model, model_config)
        team = team_of(group := self._group())
        if team is None:
            super().load_weights(model, model_config)
            return
        with team:
            # A model that fails may leave its loop open, and the other workers waiting in theirs.
            with contextlib.ExitStack() as loops:
                loops.callback(setattr, self, "_shared", None)
                self._shared = _Shared(group, team, loops)
                super().load_weights(model, model_config)
            team.end()

    def _get_weights_iterator(self, source: Any) -> Weights:
        folder, files, is_safetensors, index = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        # In pickles and in torchao's files, a weight may be an object that vLLM has to rebuild.
        if not is_safetensors or self.load_config.safetensors_load_strategy == "torchao":
            yield from super()._get_weights_iterator(source)
            return
        if (skipped := self._encoder_only_lm_prefixes) is not None:
            files = weight_utils.filter_mm_encoder_only_safetensors_files(
                files, folder, index, skipped, weights_mapper=self._encoder_only_weights_mapper
            )
            if not files:
                raise RuntimeError(f"{folder}: no file holds weights of the encoder")
        if source.is_unused_weight is not None:
            files = weight_utils.filter_safetensors_files_by_weight_name(
                files, source.is_unused_weight
            )
        if self.load_config.release_weight_page_cache:
            weight_utils.record_checkpoint_files(files)
        self.counter_before_loading_weights: float = (
            self.counter_before_loading_weights or time.perf_counter()
        )
        # Where two files hold one name, the later one counts, so the order must be vLLM's.
        for file in sorted(files, key=weight_utils._natural_sort_key):
            for name, tensor in self._weights_in(file):
                yield source.prefix + name, tensor

    def _weights_in(self, file: str) -> Weights:
        from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

        from ..api.checkpoint import Checkpoint
        from ..formats.names import Location
        from ..formats.safetensors.reader import open_catalog
        from ..storage.store import LOCAL
        from ..torch import iterate

        def is_wanted(name: str) -> bool:
            return not should_skip_weight(name, self.local_expert_ids)

        # Opening it by its path would bring in the other shards of its set.
        with Checkpoint(open_catalog(LOCAL, Location("safetensors", file, (file,)))) as checkpoint:
            if (shared := self._shared) is None:
                yield from iterate(checkpoint, is_wanted, self._device())
                return
            shared.team.meet("file", None)  # one may have failed since the last file's end
            weights: Any = iterate(checkpoint, is_wanted, self._device(), group=shared.group)
            yield from shared.loops.enter_context(contextlib.closing(weights))

    def _group(self) -> Any:
        """Return the workers that go through the same weights in step with this one, if any do."""
        from vllm.distributed import get_tp_group, model_parallel_is_initialized

        from ..torch.tensors import choose_device

        # With different experts, workers could reach an exchange and a collective of the model's
        # in different orders.
        if self.local_expert_ids is not None or not model_parallel_is_initialized():
            return None
        workers, on_gpu = get_tp_group(), choose_device(self._device()).type == "cuda"
        return workers.device_group if on_gpu else workers.cpu_group

    def _device(self) -> str:
        """Take the worker's GPU, unless vLLM is to keep weights on the host that may not fit it."""
        from vllm.config import get_current_vllm_config_or_none

        config = get_current_vllm_config_or_none()
        offloads = config and config.engram_config and config.engram_config.cpu_offload
        on_host = config and config.device_config.device_type != "cuda"
        return "cpu" if offloads or on_host or self.load_config.device == "cpu" else "auto"
