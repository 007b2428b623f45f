"""What the commands share: reading flags, showing progress and ending with the right code."""
