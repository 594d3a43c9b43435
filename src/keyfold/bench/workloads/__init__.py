"""The kinds of workload. Each module holds the inputs, the right answer, keyfold's call and the peers."""
