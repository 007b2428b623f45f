"""The built-in add-ons, which change an algorithm through the hooks of `Addon`."""
