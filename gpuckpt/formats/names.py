"""How TensorFlow names the files of a checkpoint."""

import re

MAX_SHARDS = 99_999
STATE_FILE = "checkpoint"

DATA = re.compile(r"(.*)\.data-[0-9]{5}-of-[0-9]{5}", re.DOTALL)
# A V1 shard, or the pattern that a Saver returns for all of them.
SHARD = re.compile(r"(.*)(?<!\.data)-(?:[0-9]{5}|\?{5}|\*)-of-(?!0{5})([0-9]{5})", re.DOTALL)


def shard_paths(prefix: str, count: int) -> list[str]:
    return [f"{prefix}-{shard:05}-of-{count:05}" for shard in range(count)]


def data_paths(prefix: str, count: int) -> list[str]:
    return shard_paths(prefix + ".data", count)
