"""OpenAI's completions and chat completions, with vLLM's extra fields."""
