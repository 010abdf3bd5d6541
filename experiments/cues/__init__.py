"""Cues that can be inserted into photos and removed from them, and the trial of those edits."""
