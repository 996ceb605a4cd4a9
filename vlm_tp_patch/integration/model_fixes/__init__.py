"""One file for each model or layer that stock gets wrong."""
