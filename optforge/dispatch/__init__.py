"""From a command line to a task that runs on each rank."""
