"""What a solve depends on: the problem's code and state, and the files that it reads."""
