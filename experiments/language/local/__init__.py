"""The language steps on this machine, with no key."""
