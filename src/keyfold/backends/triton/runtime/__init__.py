"""Runs recipes."""
