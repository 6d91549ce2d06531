"""Types shared by the gateway, the workers and the client. They depend on pydantic alone."""
