"""What every algorithm is built from. Nothing here reads a file or prints."""
