"""An assertion on a device for which PyTorch has none."""

import torch

from keyfold.core.dispatch import execute
from keyfold.core.problem import Index, Ravel


def assert_by_kernel(condition: torch.Tensor) -> None:
    """It fails as an index out of range does. torch_npu would wait, and assert on the host."""
    execute(Ravel((Index((~condition).reshape(1).int(), 1, "condition", (1,), "assert"),)))
