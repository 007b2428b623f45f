"""Playing episodes with a trained agent: all of `evaluate`, `dropout` and `render`."""
