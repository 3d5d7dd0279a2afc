"""Finds the roles that suit the load.

`demand` measures the load, `headroom` predicts how much of it a layout can take, and `decision` picks the
layout. `roles` turns that into changes of role, and `balancer` says when.
"""
