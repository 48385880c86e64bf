"""Keeps libzmq out of the user's process, because it answers some faults of its own with abort().

The monitor binds its port and hands it to a relay process, which runs ZeroMQ there and passes whole
messages to and fro over a socket pair. If the relay dies, the monitor starts another on the same port.

    witnesses  -- ZeroMQ -->  relay (`server`)  -- socket pair -->  monitor (`handle`)

Only `server` imports zmq. Where no Python can be started, it runs on a thread of the monitor's process.
"""
