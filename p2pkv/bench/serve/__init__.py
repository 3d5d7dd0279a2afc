"""`p2pkv bench serve`: a load tester for any OpenAI-compatible server."""
