"""All of `graph`: it reads runs into one DataFrame, of which tables and figures are views.

Start with frame.py, which describes the columns. This package prints nothing.
"""
