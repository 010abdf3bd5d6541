"""What a work folder stores: settings, the cache, and the marks on stale results."""
