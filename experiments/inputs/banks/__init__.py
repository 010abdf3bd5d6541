"""Makes concept banks, and the tables that come with them."""
