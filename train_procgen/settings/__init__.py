"""Every option, the one function that gives it its value, and what identifies an experiment."""
