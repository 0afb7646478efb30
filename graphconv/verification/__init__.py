"""`graphconv verify`: problems on seeded data, against the float64 reference."""
