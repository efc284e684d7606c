"""Recognises, by name, the tensors that belong to training and not to the model."""

import re
from collections.abc import Container

from .base import Catalog

# TF1 names a slot after its variable and its optimizer: `dense/kernel/Adam_1`.
_SLOT = re.compile(
    r"(?:Adam|AdamW|Adamax|Nadam|LazyAdam|AdamOptimizer|Momentum|RMSProp|Adagrad|Adadelta"
    r"|AdagradDA|ProximalAdagrad|Ftrl|LAMB|Adafactor|LARS|LARSOptimizer)(?:_[0-9]+)?"
    r"|adam_[mv]|lamb_[mv]|(?:Adafactor|adafactor)(?:_v[rc]?|_m)"
)
# Keras's optimizers in TF1 checkpoints: `training/Adam/dense/kernel/m`.
_KERAS_SLOT = re.compile(
    r"(?:training(?:_[0-9]+)?/)?(?:Adam|Adamax|Nadam|SGD|RMSprop|Adagrad|Adadelta|Ftrl)/"
    r"(?:(.+)/(?:m|v|vhat|rms|mg|momentum|accumulator|accum_grad|accum_var|linear)"
    r"|iter|decay|learning_rate|beta_[12]|momentum|rho)",
    re.DOTALL,
)
_POWERS = re.compile(r"(?:.*/)?beta[12]_power(?:_[0-9]+)?", re.DOTALL)
# For TF2 keys without their object graph. A layer may be called `bid_optimizer` too, so the
# attribute must also be one that optimizers have.
SETTINGS = frozenset(
    ["iter", "decay", "learning_rate", "momentum", "rho", "beta_1", "beta_2", "momentum_cache"]
)
_ATTRIBUTE = (
    rf"(?:{'|'.join(sorted(SETTINGS))}|_?iterations|_(?:current_)?learning_rate|beta[12]_power"
    r"|epsilon|weight_decay|learning_rate_power|l[12]_regularization_strength"
    r"|step_counter|dynamic_scale|loss_scale/(?:current_loss_scale|good_steps)"
    r"|_(?:variables|momentums|velocities)/[0-9]+)/\.ATTRIBUTES/.*"
)
_OF_OPTIMIZER = re.compile(
    rf"(?:.*/)?(?:[a-z0-9]+_)*optimizer(?:_[a-z0-9]+)?/{_ATTRIBUTE}", re.DOTALL
)
_HOLDER = re.compile(rf"(.+?)/(?:inner_optimizer/)?{_ATTRIBUTE}", re.DOTALL)
_SLOT_HOLDER = re.compile(r"/\.OPTIMIZER_SLOT/([^/]+)/")
# Lightning numbers its optimizers, as `optimizer_0` or `optimizer_states.0`. Megatron writes
# `optimizer.distributed.`, after `chained_0.` if it has several.
_OF_TORCH_OPTIMIZER = re.compile(
    r"((?:\w+\.)?optim(?:izer)?s?(?:_states?(?:_dict)?)?(?:[._][0-9]+)?)"
    r"\.(?:state\.[^.]+|param_groups|(?<=optimizer\.)distributed)\."
)
# Under Keras 3 a model's own weights can be reached first through its optimizer.
KERAS_WEIGHTS = "_trainable_variables"
_BOOKKEEPING = re.compile(
    r"_CHECKPOINTABLE_OBJECT_GRAPH|global_step|save_counter/\.ATTRIBUTES/VARIABLE_VALUE"
    r"|(?:.*/)?\.ATTRIBUTES/OBJECT_CONFIG_JSON|(?:.*/)?keras_api/metrics/.*",
    re.DOTALL,
)


def is_slot(name: str, names: Container[str]) -> bool:
    """Say whether a tensor is an optimizer's state for one variable."""
    if "/.OPTIMIZER_SLOT/" in name:
        return True
    variable, _, last = name.rpartition("/")
    if not _SLOT.fullmatch(last):
        match = _KERAS_SLOT.fullmatch(name)
        variable = match[1] if match else ""
    if not variable:
        return False
    # An optimizer that is made inside a variable scope puts that scope in front once more.
    parts = variable.split("/", 8)
    return any("/".join(parts[skip:]) in names for skip in range(len(parts)))


def is_optimizer_state(name: str, names: Container[str]) -> bool:
    """Say whether a tensor is a slot, or one of an optimizer's counters and settings."""
    if is_slot(name, names) or _POWERS.fullmatch(name):
        return True
    if "optim" in name and (_OF_OPTIMIZER.fullmatch(name) or _OF_TORCH_OPTIMIZER.match(name)):
        return True
    return (match := _KERAS_SLOT.fullmatch(name)) is not None and not match[1]


def of_optimizer(catalog: Catalog, name: str) -> bool:
    """Say the same of a stored tensor. An object graph outranks names."""
    variable = catalog.variable(name)
    if variable.node is not None:
        return variable.of_optimizer
    return is_optimizer_state(name, catalog.names)


def optimizer_of(name: str) -> str:
    """Return the path of the optimizer that has this state, or "" for TF1, which has no paths."""
    if match := _SLOT_HOLDER.search(name):
        return match[1].replace(".S", "/")
    match = _OF_TORCH_OPTIMIZER.match(name) or _HOLDER.fullmatch(name)
    return match[1] if match else ""


def mistaken_drop(pattern: str, name: str) -> str:
    """Object if a pattern that is aimed at an optimizer leaves out a weight of the model."""
    if "optimizer" not in pattern or KERAS_WEIGHTS in pattern:
        return ""
    if f"optimizer/{KERAS_WEIGHTS}/" not in name:
        return ""
    return (
        f"'{pattern}' leaves out this weight of the model, which Keras 3 stores under its "
        f"optimizer; use drop_optimizer, or a pattern that names {KERAS_WEIGHTS}"
    )


def is_bookkeeping(name: str) -> bool:
    return _BOOKKEEPING.fullmatch(name) is not None
