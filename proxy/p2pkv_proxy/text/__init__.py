"""Converts text to token ids and back, and checks that grammars compile. Workers take and give only ids."""
