"""Runs Chain-of-Explanation: surveys channels, builds their atlas, and explains photos by it."""
