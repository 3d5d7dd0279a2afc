"""How operators and probes see a worker: its HTTP port, its metrics, and the watchdog that ends it."""
