"""Starting or resuming a run, the training loop, and saving."""
