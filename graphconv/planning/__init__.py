"""From a graph to a schedule: fuse, choose, lower, pack, verify. Nothing here needs a GPU."""
