"""The default fit from few solves, beside the same fit without a teacher and beside peers."""
