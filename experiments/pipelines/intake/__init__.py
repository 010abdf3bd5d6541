"""Tests on a sample how the model and its photos are read, and says so before any long step."""
