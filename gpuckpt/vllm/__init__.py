"""`vllm serve MODEL --load-format gpuckpt`. Every vLLM process runs this, whatever its format."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_LOADERS = "vllm.model_executor.model_loader"


def register() -> None:
    """Offer the format once vLLM has imported its loaders. It calls this through an entry point.

    Only its workers need them, and importing them here would slow the start of every other process.
    """
    if _LOADERS in sys.modules:
        _add_to(sys.modules[_LOADERS])
    else:
        sys.meta_path.insert(0, _Finder())


def _add_to(loaders: ModuleType) -> None:
    from .loader import Loader

    loaders.register_model_loader("gpuckpt")(Loader)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _LOADERS else None
        if spec and spec.origin:
            spec.loader = _ThenAdd(name, spec.origin)
        return spec


class _ThenAdd(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_to(module)
