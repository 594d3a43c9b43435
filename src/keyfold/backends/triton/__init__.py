"""The Triton back end. A call goes one way: backend -> job -> plan -> recipe of kernels -> launch."""
