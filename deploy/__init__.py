"""Running jobs: the command line, the launcher, and processes that are started by hand."""
