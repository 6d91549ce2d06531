"""The built-in networks, which compute features from video frames."""
