"""`anygpu doctor`: proves that a device computes correctly, and turns off the fast paths that do not."""
