"""The report folder. No other package knows its files."""
