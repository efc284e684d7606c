"""Recognises, by name, the tensors that belong to training and not to the model."""

import re
from collections.abc import Container

# TF1 names a slot after its variable and its optimizer: `dense/kernel/Adam_1`.
_SLOT = re.compile(
    r"(.+)/(?:(?:Adam|AdamW|Adamax|Nadam|LazyAdam|AdamOptimizer|Momentum|RMSProp|Adagrad|Adadelta"
    r"|AdagradDA|ProximalAdagrad|Ftrl|LAMB|Adafactor|LARS|LARSOptimizer)(?:_[0-9]+)?"
    r"|adam_[mv]|lamb_[mv]|(?:Adafactor|adafactor)(?:_v[rc]?|_m))",
    re.DOTALL,
)
# Keras's optimizers in TF1 checkpoints: `training/Adam/dense/kernel/m`.
_KERAS_SLOT = re.compile(
    r"(?:training(?:_[0-9]+)?/)?(?:Adam|Adamax|Nadam|SGD|RMSprop|Adagrad|Adadelta|Ftrl)/"
    r"(?:(.+)/(?:m|v|vhat|rms|mg|momentum|accumulator|accum_grad|accum_var|linear)"
    r"|iter|decay|learning_rate|beta_[12]|momentum|rho)",
    re.DOTALL,
)
_POWERS = re.compile(r"(?:.*/)?beta[12]_power(?:_[0-9]+)?", re.DOTALL)
# Under Keras 3 a model's own weights can be reached first through its optimizer.
_OF_OPTIMIZER = re.compile(
    r"(?:.*/)?(?:[a-z0-9]+_)*optimizer(?:_[a-z0-9]+)?/(?!(?:.*/)?_trainable_variables/)"
    r".*\.ATTRIBUTES/.*",
    re.DOTALL,
)
_OF_TORCH_OPTIMIZER = re.compile(r"(?:\w+\.)?optim(?:izers?)?\.(?:state|param_groups)\.")
_BOOKKEEPING = re.compile(
    r"_CHECKPOINTABLE_OBJECT_GRAPH|global_step|save_counter/\.ATTRIBUTES/VARIABLE_VALUE"
    r"|(?:.*/)?\.ATTRIBUTES/OBJECT_CONFIG_JSON|(?:.*/)?keras_api/metrics/.*",
    re.DOTALL,
)


def is_slot(name: str, names: Container[str]) -> bool:
    """Say whether a tensor is an optimizer's state for one variable."""
    if "/.OPTIMIZER_SLOT/" in name:
        return True
    match = _SLOT.fullmatch(name) or _KERAS_SLOT.fullmatch(name)
    if not match or not match[1]:
        return False
    # An optimizer that is made inside a variable scope puts that scope in front once more.
    parts = match[1].split("/", 8)
    return any("/".join(parts[skip:]) in names for skip in range(len(parts)))


def is_optimizer_state(name: str, names: Container[str]) -> bool:
    """Say whether a tensor is a slot, or one of an optimizer's counters and settings."""
    if is_slot(name, names) or _POWERS.fullmatch(name):
        return True
    if "optim" in name and (_OF_OPTIMIZER.fullmatch(name) or _OF_TORCH_OPTIMIZER.match(name)):
        return True
    return (match := _KERAS_SLOT.fullmatch(name)) is not None and not match[1]


def is_bookkeeping(name: str) -> bool:
    return _BOOKKEEPING.fullmatch(name) is not None
