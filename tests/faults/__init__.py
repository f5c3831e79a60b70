"""Kills, freezes, restarts and broken networks, against real processes and with no torch."""
