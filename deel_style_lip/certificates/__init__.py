"""The passes over a program that prove its bound and its radii, and estimates beside them."""
