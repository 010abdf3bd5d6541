"""Sets up what every command needs around its own work."""
