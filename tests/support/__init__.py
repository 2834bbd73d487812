"""What the tests and benchmarks share: servers, savers, small graphs and child processes."""
