"""The one request, and the one stream of events, that every HTTP API is translated to and from."""
