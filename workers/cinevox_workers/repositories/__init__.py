"""Conversion between stored resources and the objects that `cinevox_science` works on."""
