"""Runs CBM-zero on images or arrays, and gives a fit whose concepts and classes have names."""
