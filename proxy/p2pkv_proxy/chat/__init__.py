"""A model's chat format: how a conversation is rendered, and how a reply is constrained and parsed."""
