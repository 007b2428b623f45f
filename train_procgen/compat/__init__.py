"""The public Python names: thin fronts, with baselines' signatures, to the rest of the package."""
