"""The algorithms and add-ons, their base classes, and the agent that they make up."""
