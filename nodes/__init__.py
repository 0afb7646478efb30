"""Node kinds, one to a file. Imported as `graphconv.nodes`."""
