"""One module per command, each defining `command`."""
