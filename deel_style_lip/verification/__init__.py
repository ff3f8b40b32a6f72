"""A bound for each input, which proves much more than the product of norms.

`network` rewrites a program as matrices and units. `search` looks for Lagrange multipliers by any
means, and `checker` alone decides what they prove. docs/verify.md has the derivation.
"""
