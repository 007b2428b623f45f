"""Every option, declared and checked once, and the plan of a run that follows from them."""
