"""The Python interface: a typed call for every command."""
