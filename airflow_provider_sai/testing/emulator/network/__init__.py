"""The HTTP server, the in-process transports and fault injection."""
