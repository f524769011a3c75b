"""The `onepass` command: a file a command, each of which parses, calls the library and prints."""
