"""The worker daemon. `daemon.py` puts it together, and `loop.py` is what it spends its time in."""
