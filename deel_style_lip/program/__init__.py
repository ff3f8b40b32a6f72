"""A model, lowered once into an immutable program of primitives that every certificate reads."""
