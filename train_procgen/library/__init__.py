"""The public Python interface: thin, baselines-shaped fronts to the parts below."""
