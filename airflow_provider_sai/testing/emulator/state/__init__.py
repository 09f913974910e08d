"""The state of the account, its machines and their turns."""
