"""Run the units of a stage on an engine, with retries, time limits and progress."""
