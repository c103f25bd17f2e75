"""The engine, and the HTTP server on top of it."""
