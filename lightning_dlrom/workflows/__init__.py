"""Each subcommand as a function, which takes the objects that it names among `model`, `data` and `run`."""
