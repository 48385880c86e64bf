"""Keeps libzmq out of the user's process, because libzmq calls abort() on some faults of its own.

The monitor binds its port and hands it to a relay process. The relay runs ZeroMQ on that port, and passes
whole messages to and from the monitor over a socket pair. If the relay dies, the monitor starts another
on the same port.

    witnesses  -- ZeroMQ -->  relay (`server`)  -- socket pair (`protocol`) -->  monitor (`handle`)

Only `server` imports zmq. Where no Python can be started, it runs on a thread of the monitor's process.
"""
