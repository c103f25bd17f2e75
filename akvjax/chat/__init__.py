"""Messages and cache operations to a `History`; generated tokens to text."""
