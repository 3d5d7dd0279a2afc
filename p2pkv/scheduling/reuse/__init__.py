"""Moves cached prefixes between this worker's device, its host tier and its peers.

The scheduler talks only to `prefix_mover.PrefixMover`. Whatever arrives goes into the prefix cache, so a
request uses it as it would any other hit.
"""
