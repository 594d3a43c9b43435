"""The Triton back end. A call goes one way: backend -> spec -> plan -> recipe of kernels -> launch."""
