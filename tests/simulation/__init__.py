"""Random workflows on the real executor and engine, under a virtual clock and injected faults."""
