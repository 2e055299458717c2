"""The only modules that use Firedrake itself. It starts MPI, so the trainer never runs them."""
