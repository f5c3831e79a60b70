"""One module for each kind of work. A work takes the options, and returns its section."""
