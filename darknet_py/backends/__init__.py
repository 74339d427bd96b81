"""The devices that can run a plan."""
