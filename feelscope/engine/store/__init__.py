"""Where projections are kept: immutable block files, merged into one HDF5 file a set."""
