"""Reads fine-tuned weights from checkpoints, accounts for every tensor, and writes them back."""
