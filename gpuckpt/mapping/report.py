"""What a restore did, or would do."""

import time
from dataclasses import dataclass, field
from typing import Self

from ..core.errors import listed, printable
from ..core.text import size_text, table


@dataclass
class Report:
    """The outcome of a restore or a conversion. It prints as a short table."""

    restored: dict[str, tuple[str, ...]] = field(default_factory=dict)  # target: its sources
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)  # target: (from, to)
    resized: list[str] = field(default_factory=list)  # targets that their sources cover in part
    missing: list[str] = field(default_factory=list)  # targets without a source
    unused: list[str] = field(default_factory=list)  # sources without a target, in whole or in part
    dropped: list[str] = field(default_factory=list)  # by a rule, or as training state
    unsaved: list[str] = field(default_factory=list)  # kept: a module's state dict omits them
    tokens: dict[str, tuple[int, int]] = field(default_factory=dict)  # target: (matched, of new)
    skipped: dict[str, str] = field(default_factory=dict)  # by `convert`: name, reason
    inferred: list[str] = field(default_factory=list)  # by `convert`: those of inferred shapes
    destination: str = ""  # of `convert`, with its format
    bytes: int = 0  # of stored values that were used
    bytes_read: int = 0  # with the rest of what their checksums cover
    seconds: float = 0.0
    dry_run: bool = False

    def finished(self, start: float, dry_run: bool) -> Self:
        self.seconds, self.dry_run = time.perf_counter() - start, dry_run
        return self

    def __str__(self) -> str:
        casts = ", ".join(sorted({f"{old} to {new}" for old, new in self.cast.values()}))
        rows = [("restored", len(self.restored), ""), ("cast", len(self.cast), casts)]
        for kind in ("resized", "missing", "unused", "dropped"):
            rows.append((kind, len(getattr(self, kind)), listed(getattr(self, kind), most=3)))
        if self.unsaved:
            kept = f"{listed(self.unsaved, most=3)}: as the constructor computed them"
            rows.append(("unsaved", len(self.unsaved), kept))
        for name, (matched, total) in self.tokens.items():
            rows.append(("matched", matched, f"of the {total} tokens of '{name}'"))
        reasons: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            reasons.setdefault(reason, []).append(name)
        rows += [("skipped", len(n), f"{listed(n, most=20)}: {why}") for why, n in reasons.items()]
        if self.inferred:
            rows.append(
                ("inferred", len(self.inferred), "shapes; a lost last shard would not show")
            )
        where = f" for {printable(self.destination)}" if self.destination else ""
        when = "; dry run, nothing written" if self.dry_run else f" in {self.seconds:.3f} s"
        read = "" if self.dry_run else f", {size_text(self.bytes_read)} read"
        return f"{table(rows, right=[1])}\n{size_text(self.bytes)} used{where}{read}{when}"
