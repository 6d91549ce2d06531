"""Results of the client and the library as HTML, pandas and xarray. It loads only NumPy."""
