"""Turn output: schema validation, sample data, scripted output and screenshots."""
