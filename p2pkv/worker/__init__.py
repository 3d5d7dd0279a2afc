"""A worker daemon: the step loop that joins scheduling, the runner and transfers."""
