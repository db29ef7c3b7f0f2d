"""The local half of particles."""
