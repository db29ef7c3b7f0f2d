"""Products, factorisations and Fourier transforms. Start with `products.py`."""
