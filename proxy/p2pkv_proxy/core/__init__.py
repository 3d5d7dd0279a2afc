"""The proxy's decisions: who is in the fleet, where a request goes, and how it survives its workers.

Nothing here does I/O or reads a clock. `hub.py` is the way in.
"""
