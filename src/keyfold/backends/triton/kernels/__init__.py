"""Device code, and the records that it takes."""
