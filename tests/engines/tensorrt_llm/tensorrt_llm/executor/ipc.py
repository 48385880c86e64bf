import zmq


class IpcQueue:
    def __init__(self, address=None, *, is_server=False):
        self.socket = zmq.Context.instance().socket(zmq.PAIR)
        self.socket.linger = 1000
        if address is None:
            address = f"tcp://127.0.0.1:{self.socket.bind_to_random_port('tcp://127.0.0.1')}"
        else:
            (self.socket.bind if is_server else self.socket.connect)(address)
        self.address = address

    def poll(self, seconds):
        return bool(self.socket.poll(seconds * 1000))

    def put(self, message):
        self.socket.send_pyobj(message)

    def get(self):
        return self.socket.recv_pyobj()

    def notify_with_retry(self, message, seconds=120):
        """Whether the other end has acknowledged it."""
        self.put(message)
        return self.poll(seconds) and bool(self.get())
