"""A worker's decisions, in plain integers: what runs, what waits, what leaves and who holds a block."""
