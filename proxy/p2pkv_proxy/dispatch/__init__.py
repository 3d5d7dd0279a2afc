"""Connects the decisions of `core` to the control socket, the clock, and the tasks that answer clients."""
