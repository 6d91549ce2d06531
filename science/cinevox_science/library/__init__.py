"""The interface for notebooks and scripts. `cinevox_science` exports its names."""
