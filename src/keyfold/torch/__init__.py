"""keyfold inside PyTorch. Importing this package registers the custom ops, `torch.ops.keyfold`."""

from keyfold.torch.dispatch import solve

__all__ = ["solve"]
