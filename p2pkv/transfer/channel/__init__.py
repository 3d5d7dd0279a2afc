"""Carries control messages between engines, in order.

A message travels by ZMQ, or between engines on one machine mostly by a Unix socket. No code outside this
package knows which.
"""
