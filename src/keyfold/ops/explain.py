"""What a call would do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keyfold.backends import Plan, Planned
from keyfold.core import settings


@dataclass(frozen=True)
class Explanation:
    backend: str  # "cpu" or "triton"
    plan: Plan

    @property
    def reasons(self) -> tuple[str, ...]:
        return self.plan.reasons

    def __str__(self) -> str:
        lines = [f"back end: {self.backend}", f"plan: {self.plan}"]
        return "\n".join([*lines, *(f"  - {reason}" for reason in self.reasons)])


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The back end and the plan that `function(*args, **kwargs)` would use, and why. Nothing is written.

    An index is read only where the size of the result depends on it. For a function of several steps,
    such as `softmax`, this is the plan of the first.
    """
    if not getattr(function, "__module__", "").startswith("keyfold.ops."):
        raise TypeError(f"explain takes one of keyfold's operators, got {function!r}")
    try:
        with settings.changed(explains=True):
            function(*args, **kwargs)
    except Planned as planned:
        return Explanation(planned.backend, planned.plan)
    raise ValueError(f"this call of {function.__name__} launches no kernel, so it has no plan")
