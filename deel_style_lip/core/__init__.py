"""What layers are made of: the base class, operators (geometry) and parametrizations."""
