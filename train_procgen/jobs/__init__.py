"""The wiring behind the commands: builds or restores the parts and drives them."""
