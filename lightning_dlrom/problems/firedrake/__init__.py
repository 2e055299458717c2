"""The only modules that use Firedrake itself. It starts MPI, so they import it on first use, in a worker."""
