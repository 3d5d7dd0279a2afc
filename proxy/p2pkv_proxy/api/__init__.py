"""The HTTP APIs. Each translates its bodies to the neutral request, and the neutral events to its replies."""
