"""Pure functions from descriptions to SVG."""
