"""From the command line to a `Run`: everything that is settled before the first step."""
