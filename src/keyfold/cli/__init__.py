"""The `keyfold` command."""
