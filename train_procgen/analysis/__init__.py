"""All of `graph`: reading logs, grouping runs, the table and the plot."""
