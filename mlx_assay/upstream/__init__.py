"""Every reach into another library's internals. Each module gives its reason, and has a test."""
