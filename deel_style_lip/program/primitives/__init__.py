"""The operations that programs are made of. Each states its constant and its rounding, once."""
