"""Learning curves: reading logs, grouping runs, the table and the plot."""
