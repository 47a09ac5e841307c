"""Grouped matrix products, whose groups' sizes only the device knows, as a mixture of experts has them."""
