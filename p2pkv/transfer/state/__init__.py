"""The state machines of transfers. They have no I/O, clock or threads.

A `Sender` or a `Receiver` holds the transfers with one peer in one direction. Events go in through its
methods. It answers with actions and messages, which its caller takes and carries out.
"""
