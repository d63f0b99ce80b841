"""Source to Plan to folder."""
