"""Rules for matrix products, factorisations and Fourier transforms. Start with `products.py`."""
