"""Playing episodes with a trained agent: scores, dropout comparisons and video."""
