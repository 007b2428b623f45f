"""The network: trunks, the LSTM, heads, dropout and distributions over actions."""
