"""The verbs of the command line. They alone own the process: launching, signals, environment and exit status."""
