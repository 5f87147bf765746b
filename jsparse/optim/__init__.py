"""Selection rules, schedules and chunked Adam."""
