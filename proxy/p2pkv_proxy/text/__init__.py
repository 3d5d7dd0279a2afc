"""Text to token ids and back, and the trial of grammars. Workers take and give ids."""
