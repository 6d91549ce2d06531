"""Maps of level, window and timescale, from the marginal likelihood of groups of units."""
