"""Maps of hierarchy and of process memory (sections 2.7–2.9)."""
