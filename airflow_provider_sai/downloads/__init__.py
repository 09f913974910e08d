"""Copy files from a machine through Sai's direct control."""
