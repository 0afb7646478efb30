"""Choosing variants by measurement, and remembering the choices."""
