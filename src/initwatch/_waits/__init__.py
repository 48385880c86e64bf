"""From the evidence on a thread to what it waits for."""
