"""The Sai API without an agent. It shares no code with the client, so each detects the other's bugs."""
