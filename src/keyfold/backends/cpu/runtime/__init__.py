"""The threads that run jobs."""
