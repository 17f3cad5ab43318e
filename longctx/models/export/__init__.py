"""Writing `final/` and `adapter/`. An export is the base, with the trained tensors replaced."""
