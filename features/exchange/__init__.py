"""Features out to HDF5 and .npy files, and in from them."""
