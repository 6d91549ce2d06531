"""A common space across subjects (Güçlü and van Gerven 2017)."""
