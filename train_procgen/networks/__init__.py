"""The policy network: trunks, heads, dropout and action sampling."""
