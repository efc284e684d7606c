"""Gets into transformers' `from_pretrained` for one call, without changing any class of its own.

That method asks its class for a model, and later to load the weights. A stand-in is a subclass
that makes models of the real class, and has another answer only to the second question.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import (
    _BaseAutoModelClass,
    add_generation_mixin_to_remote_model,
)

Load = Callable[..., Any]

_HUB_OPTIONS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def stand_in_for(model_class: Any, load: Load, name: Any, options: dict[str, Any]) -> Any:
    """Return a class whose `from_pretrained` calls `load`. It may take some of the `options`."""
    kinds = (PreTrainedModel, _BaseAutoModelClass)
    if not isinstance(model_class, type) or not issubclass(model_class, kinds):
        raise TypeError(f"expected a model class or an Auto class first, not {model_class!r}")
    if issubclass(model_class, PreTrainedModel):
        return _for_model(model_class, load)
    if options.get("trust_remote_code") and (remote := _remote_class(model_class, name, options)):
        options.pop("code_revision", None)
        return _for_model(remote, load)
    return _subclass(model_class, _model_mapping=_StandIns(model_class, load))


def _subclass(parent: type, **members: Any) -> type:
    # transformers tells its own classes from others by their names.
    return type(parent.__name__, (parent,), {"__module__": parent.__module__, **members})


def _for_model(model_class: type, load: Load) -> type:
    def build(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return model_class(*args, **kwargs)

    return _subclass(model_class, __new__=build, _load_pretrained_model=staticmethod(load))


class _StandIns(Mapping[type, Any]):
    """An Auto class's table from configs to model classes, with a stand-in for each."""

    def __init__(self, auto_class: Any, load: Load) -> None:
        self._table, self._load = auto_class._model_mapping, load
        self.register = self._table.register

    def __getitem__(self, config_class: type) -> Any:
        found = self._table[config_class]
        if isinstance(found, list | tuple):
            return [_for_model(each, self._load) for each in found]
        return _for_model(found, self._load)

    def __contains__(self, config_class: object) -> bool:
        return config_class in self._table

    def __iter__(self) -> Iterator[type]:
        yield from self._table

    def __len__(self) -> int:
        return len(self._table)


def _remote_class(auto_class: Any, name: Any, options: Mapping[str, Any]) -> Any:
    """Find the class of a model that brings its own code, which is in no Auto class's table."""
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config = options.get("config")
    if not isinstance(config, PreTrainedConfig):
        config = AutoConfig.from_pretrained(name, trust_remote_code=True, **hub)
    if auto_class.__name__ not in getattr(config, "auto_map", ()):
        return None
    reference = config.auto_map[auto_class.__name__]
    remote: Any = get_class_from_dynamic_module(reference, name, **hub)
    remote.register_for_auto_class(auto_class=auto_class)
    return add_generation_mixin_to_remote_model(remote)  # type: ignore[no-untyped-call]
