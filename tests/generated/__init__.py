"""Random graphs, driven by random operations. `make generated` runs many more seeds."""
