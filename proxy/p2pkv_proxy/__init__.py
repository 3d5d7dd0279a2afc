"""The proxy: OpenAI's HTTP API in front of any number of workers."""
