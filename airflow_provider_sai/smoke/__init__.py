"""Check undocumented behaviour of the Sai API, with a real API key and a few harmless turns."""
