"""The command line. `commands` and `aliases` declare options; the work is imported only when it runs."""
