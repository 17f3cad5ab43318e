"""The kernels for head dims above 256, where one warpgroup's registers no longer hold a row of the result."""
