"""The Triton back end. A call goes one way: backend -> spec -> plan -> recipe of kernels -> launch."""

from keyfold.backends import Unavailable

try:
    import triton
except ImportError as error:
    raise Unavailable(f"tensors on a device need Triton, which cannot be imported: {error}") from error

# Kernels are launched through Triton's private interfaces, so another release could do anything.
TESTED = ("3.6", "3.7", "3.8", "3.9")
if ".".join(triton.__version__.split(".")[:2]) not in TESTED:
    raise Unavailable(
        f"keyfold works with Triton {TESTED[0]} to {TESTED[-1]}, but {triton.__version__} is installed"
    )
