"""Moves cached prefixes between this worker's device, its host tier and its peers.

`prefix_mover.PrefixMover` owns the parts. The scheduler drives its fetcher, and the step loop gives its
server and its transfers their events. Whatever arrives goes into the prefix cache, so a request uses it
as it would any other hit.
"""
