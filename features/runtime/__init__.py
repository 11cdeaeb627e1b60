"""What every layer runs on: errors, options, atomic files, progress, devices, threads, Dask."""
