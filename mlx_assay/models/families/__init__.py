"""The families that we define ourselves. Each module here exports a `FAMILY`."""
