"""`keyfold bench`: one registry of workloads, timed beside their peers. See docs/benchmarking.md."""
