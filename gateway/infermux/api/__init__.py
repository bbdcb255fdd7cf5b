"""HTTP: the Litestar app, and one folder for each dialect."""
