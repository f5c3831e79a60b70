"""The `kills` work: the time to finish a fixed run while a trainer is killed every 30 seconds."""
