"""keyfold inside PyTorch. Importing this package registers the custom ops, `torch.ops.keyfold`."""

from keyfold.torch import onnx  # noqa: F401
from keyfold.torch.dispatch import by_node, by_op

__all__ = ["by_node", "by_op"]
