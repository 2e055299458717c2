"""Plain torch layers. Stored files name them by module and class, so moving one needs a migration."""
