"""Sends a problem straight to a back end, or through PyTorch when PyTorch must see the call."""

from typing import Any

from keyfold.arrays import Array, Library
from keyfold.execute import execute
from keyfold.problem import Problem


def solve(lib: Library, problem: Problem, *data: Array) -> Any:
    """Solve a problem. `data` are its arrays that may be traced, or None; the first gives the device."""
    if lib.is_traced(data):
        import keyfold.torch  # registers the custom ops; Dynamo runs an import for real while it traces

        return keyfold.torch.solve(problem, data)
    return execute(lib, problem, data[0])
