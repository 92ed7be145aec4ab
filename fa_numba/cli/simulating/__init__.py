"""The simulator's commands. Each imports the simulator when it runs, so that `--help` is quick."""
