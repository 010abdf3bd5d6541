"""Lists each paper's tables and figures, for `coe reproduce` to run."""
