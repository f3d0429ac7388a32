"""Wires the parts together, for the command and for a program that embeds `Server`."""
