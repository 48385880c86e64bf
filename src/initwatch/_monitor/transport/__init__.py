"""Messages between witnesses and the monitor, and the authenticated ZeroMQ sockets that carry them."""
