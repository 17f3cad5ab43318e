"""What layers keep for the backward: recomputing, offloading and tiling, and the memory that there is for them."""
