"""Find where a faulty folder departs from its source, and why."""
