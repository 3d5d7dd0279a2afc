"""The messages that processes exchange, and the state machines behind them. Nothing here does I/O."""
