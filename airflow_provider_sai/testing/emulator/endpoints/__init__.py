"""Request validation, handlers and response bodies of the endpoints."""
