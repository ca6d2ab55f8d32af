"""Jobs that span several packages. Each is what one command does, without its terminal."""
