"""The fusion rules for what lies around the scans of hybrid models, and for their gated attention."""
