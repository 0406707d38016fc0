"""The tuned twins of the kernels, for each kind of device, with their sources."""
