"""HTTP: the Litestar app, its routes, and the dialects that they speak."""
