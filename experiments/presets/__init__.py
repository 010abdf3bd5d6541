"""Flag files with the settings of the CBM-zero paper, one per data set."""
