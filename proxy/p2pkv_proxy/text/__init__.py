"""Text to token ids and back. Workers see only ids."""
