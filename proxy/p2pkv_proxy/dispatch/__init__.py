"""Joins the decisions of `core` to the control socket, and to the tasks that answer clients."""
