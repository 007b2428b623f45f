"""The learning algorithms, one per file."""
