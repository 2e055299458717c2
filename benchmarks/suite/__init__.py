"""Small problems with solvers of their own, on which the default fit meets its peers."""
