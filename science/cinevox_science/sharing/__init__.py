"""The model file, which the server and the library both write and read. It loads no torch."""
