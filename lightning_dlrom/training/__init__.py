"""The second stage of a fit: the callbacks, schedule and optimiser that every model trains with."""
