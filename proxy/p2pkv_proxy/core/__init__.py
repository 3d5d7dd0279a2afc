"""The proxy's decisions: who is in the fleet, where a request goes, and how it survives its workers.

Nothing here does I/O or reads a clock. `control_plane.py` is the way in.
"""
