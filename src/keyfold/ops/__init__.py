"""The public functions. Each checks its arguments and describes a problem."""
