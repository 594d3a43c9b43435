"""The open uses of `accelerate()`, and what each has counted."""

import os
import threading
from collections import Counter
from dataclasses import dataclass, field

lock = threading.RLock()  # the garbage collector may end a use while its thread holds this
uses: tuple["Use", ...] = ()
is_on = False

if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that it does not have
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@dataclass(eq=False)
class Use:
    exact: bool
    taken: Counter[str] = field(default_factory=Counter)
    handed_back: Counter[tuple[str, str]] = field(default_factory=Counter)
    awaits_close: bool = True  # the program holds it, and not for a `with` block

    def __str__(self) -> str:
        return "\n".join(
            [
                f"keyfold took {self.taken.total()} calls and handed back {self.handed_back.total()}",
                *(f"  took {count} x {name}" for name, count in self.taken.most_common()),
                *(f"  handed back {n} x {name}: {why}" for (name, why), n in self.handed_back.most_common()),
            ]
        )


def took(name: str) -> None:
    with lock:
        for use in uses:
            use.taken[name] += 1


def handed_back(name: str, reason: str) -> None:
    with lock:
        for use in uses:
            use.handed_back[name, reason] += 1
