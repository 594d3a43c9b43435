"""What serves NVIDIA GPUs alone."""
