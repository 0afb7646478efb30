"""Executors, and the arrays that go in and out of them."""
