"""Both promises to users: what a release documented keeps working, and what it stored opens whole."""
